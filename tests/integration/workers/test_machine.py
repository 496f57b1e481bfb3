"""GPUs as their drivers describe them, and the checks that run on the devices which are here."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import closing

import numpy as np
import pytest
from standin import build_hip

from ireefleet_jobs.devices.inventory import Needs, Node
from ireefleet_jobs.iree.backends import CompileTarget
from ireefleet_jobs.planning.matching import placements_for
from ireefleet_workers.base.module_info import code_in_module
from ireefleet_workers.base.software import installed_toolchain
from ireefleet_workers.children.pool import ChildPool
from ireefleet_workers.children.watchdog import Watchdog
from ireefleet_workers.known_good import cases
from ireefleet_workers.machine import probe
from ireefleet_workers.steps.device_check import SUITE


def cuda(capability, uuid="0a-0b", index="0"):
    facts = {"gpu-compute-capability": capability, "index": index}
    return probe.gpu_device("n", "cuda", {"path": f"GPU-{uuid}", "name": "GPU", "facts": facts})


def vulkan_twin(uuid, name="GPU", vendor="0x10de"):
    listed = {"path": f"GPU-{uuid}", "name": name, "facts": {"vendor_id": vendor}}
    return probe.gpu_device("n", "vulkan", listed)


def test_amd_cards_with_one_uuid_stay_two_and_each_is_one_card_with_its_vulkan_twin(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("IREE_HIP_DYLIB_PATH", f"file:{build_hip(tmp_path)}")
    cards = [device for device in probe.probe_this_machine().devices if device.kind == "rocm"]
    assert [(each.id.partition("/")[2], each.uri, each.arch) for each in cards] == [
        ("rocm/0000:03:00.0", "hip://0", "gfx1100"),
        ("rocm/0000:c3:00.0", "hip://1", "gfx1100"),
    ]
    on_bus = [
        vulkan_twin(f"00000000{bus}000000{16 * '0'}", vendor="0x1002") for bus in ("c3", "07")
    ]
    *_, twin = joined = probe.join_twins([*cards, *on_bus], {"ROCR_VISIBLE_DEVICES": "0,1"})
    assert (len(joined), twin.physical, twin.facts["index"]) == (3, cards[1].physical, "1")
    assert twin.facts["vulkan_target"] == "rdna3"


@pytest.fixture(scope="module")
def for_an_h100(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "suite.vmfb"
    flags = CompileTarget.of("cuda", "sm_89", ()).compiler_flags(None)
    subprocess.run([installed_toolchain().compiler, SUITE, *flags, "-o", path], check=True)
    return path


def test_ptx_goes_to_its_gpu_and_newer_ones_but_never_to_an_older(for_an_h100):
    probe = [cuda(capability, capability) for capability in ("8.0", "8.9", "9.0", "12.0")]
    node = Node(name="n", slots=1, memory=1, devices=probe, software={})
    sites = placements_for(Needs(code=code_in_module(for_an_h100)[0]), [node])
    assert [site.device.arch for site in sites] == ["sm_89", "sm_90", "sm_120"]


def test_the_ptx_for_an_h100_assembles_for_it(for_an_h100, tmp_path):
    if not (ptxas := shutil.which("ptxas", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")):
        pytest.skip("needs ptxas, of the CUDA toolkit")
    kernels = re.findall(rb"\.version [^\0]*\}", for_an_h100.read_bytes())
    assert kernels
    for ptx in kernels:
        (tmp_path / "kernel.ptx").write_bytes(ptx)
        subprocess.run([ptxas, "-arch=sm_90", "kernel.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("number", "said"), [(signal.SIGSTOP, "did not finish"), (signal.SIGSEGV, "died by SIGSEGV")]
)
def test_a_driver_that_hangs_or_crashes_costs_a_note(monkeypatch, number, said):
    class Struck(ChildPool):
        def take(self, *arguments, **options):
            os.kill((child := super().take(*arguments, **options)).pid, number)
            return child

    if number == signal.SIGSTOP:  # A crash is waited for however long it takes.
        monkeypatch.setattr(probe, "_DRIVER_PATIENCE", 0.2)
    with closing(Struck()) as pool:
        node = probe.probe_node(pool, Watchdog())
    assert [device.kind for device in node.devices if not device.is_emulated] == ["cpu", "vmvx"]
    assert all(said in note for note in node.notes)


def test_the_known_good_suite_finds_one_wrong_value():
    outputs = [want.copy() for _, want in cases._cases().values()]
    assert not cases.fault_in([each.tobytes() for each in outputs])
    outputs[1][3, 4] = np.nextafter(outputs[1][3, 4], np.inf)
    assert "matmul gave 1 wrong" in cases.fault_in([each.tobytes() for each in outputs])
