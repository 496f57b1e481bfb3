"""GPUs as their drivers describe them, and the checks that run on the devices which are here."""

import os
import re
import shutil
import signal
import subprocess
import sysconfig
import venv
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import require

from ireefleet.bundle import write_bundle
from ireefleet_jobs.devices import Needs, Node
from ireefleet_jobs.matching import sites_for
from ireefleet_jobs.targets import Aim
from ireefleet_workers import probe
from ireefleet_workers.children.pool import Pool
from ireefleet_workers.children.watchdog import Watchdog
from ireefleet_workers.known_good import cases
from ireefleet_workers.modules import code_in_module
from ireefleet_workers.software import installed_toolchain
from ireefleet_workers.steps.check import SUITE


def cuda(capability, uuid="0a-0b", index="0"):
    facts = {"gpu-compute-capability": capability, "index": index}
    return probe.gpu_device("n", "cuda", {"path": f"GPU-{uuid}", "name": "GPU", "facts": facts})


def vulkan_twin(uuid):
    listed = {"path": f"GPU-{uuid}", "name": "GPU", "facts": {"vendor_id": "0x10de"}}
    return probe.gpu_device("n", "vulkan", listed)


def test_one_gpu_is_one_physical_device_and_hiding_it_from_cuda_hides_it_from_vulkan():
    found = [cuda("9.0", "0a-0b", "3"), vulkan_twin("0A0B"), vulkan_twin("ffff")]
    seen, twin = probe.visible_devices(found, is_masked=True)
    assert (twin.kind, twin.physical, twin.facts["index"]) == ("vulkan", seen.physical, "3")
    assert len(probe.visible_devices(found, is_masked=False)) == 3


@pytest.fixture(scope="module")
def for_an_h100(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "suite.vmfb"
    flags = Aim.of("cuda", None, ()).compiler_flags(cuda("9.0"))
    subprocess.run([installed_toolchain().compiler, SUITE, *flags, "-o", path], check=True)
    return path


def test_ptx_goes_to_its_gpu_and_newer_ones_but_never_to_an_older(for_an_h100):
    gpus = [cuda(capability, capability) for capability in ("8.0", "8.9", "9.0", "12.0")]
    node = Node(name="n", slots=1, memory=1, devices=gpus, software={})
    sites = sites_for(Needs(code=code_in_module(for_an_h100)[0]), [node])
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
    class Struck(Pool):
        def take(self, *arguments, **options):
            os.kill((child := super().take(*arguments, **options)).pid, number)
            return child

    monkeypatch.setattr(probe, "_DRIVER_PATIENCE", 0.5)
    with closing(Struck()) as pool:
        node = probe.probe_node(pool, Watchdog())
    assert [device.kind for device in node.devices] == ["cpu", "vmvx"]
    assert all(said in note for note in node.notes)


def test_the_known_good_suite_finds_one_wrong_value():
    outputs = [want.copy() for _, want in cases._cases().values()]
    assert not cases.fault_in([each.tobytes() for each in outputs])
    outputs[1][3, 4] = np.nextafter(outputs[1][3, 4], np.inf)
    assert "matmul gave 1 wrong" in cases.fault_in([each.tobytes() for each in outputs])


def test_the_bundle_checks_a_host_that_has_only_numpy_and_the_runtime(tmp_path):
    require(list(Path("/usr/share/vulkan/icd.d").glob("lvp*")), "mesa-vulkan-drivers")
    write_bundle(bundle := tmp_path / "check.pyz")
    assert bundle.stat().st_size < 50e6
    venv.create(tmp_path / "bare", symlinks=True)
    command = [tmp_path / "bare/bin/python", "-I", bundle]
    assert "pip install numpy" in subprocess.run(command, capture_output=True, text=True).stderr

    ours, site = (
        Path(sysconfig.get_path("purelib")),
        next(tmp_path.glob("bare/lib/*/site-packages")),
    )
    (site / "iree").mkdir()
    for pattern in ("numpy*", "iree_base_runtime*", "iree/_runtime*"):
        for path in ours.glob(pattern):
            (site / path.relative_to(ours)).symlink_to(path)
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked
    assert {"local-task", "vulkan"} <= set(re.findall(r"passed  ([\w-]+):", checked.stdout))
