"""Code for aarch64 under qemu, with the runtime from that machine's wheel."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from boards import require_qemu
from support import CASES, adds, job_of, only

from ireefleet.reports.formats import FORMATS
from ireefleet_workers.attached.devices import USUAL_EMULATOR, emulator_command, emulator_lack
from ireefleet_workers.base.software import RUNTIME

RIGHT = {"inputs": ["2xf32=1 2"], "expect": ["2xf32=2 3"]}
EMULATED = {"arch": "aarch64", "emulate": True}


@pytest.fixture(autouse=True)
def qemu():
    require_qemu()


def test_without_emulate_nothing_is_emulated_or_listed(cli):
    (cli.cwd / "add.mlir").write_text(adds(1.0))
    result = cli.json("run", "add.mlir", "--target", "cpu:aarch64")["results"][0]
    assert (result["outcome"], result["emulated"]) == ("unplaceable", False)
    assert "With --emulate" in result["message"]
    assert "qemu" not in cli("devices").stdout


def test_results_are_judged_marked_everywhere_and_never_timed(run, fleet):
    right = RIGHT | {"name": "right", "benchmark": True}
    wrong = RIGHT | {"name": "wrong", "expect": ["2xf32=2 4"]}
    report = run(job_of(adds(1.0), right, wrong, target=EMULATED))
    assert [(r.outcome, r.emulated) for r in report.results] == [
        ("passed", True),
        ("mismatch", True),
    ]
    passed = report.replace(name="job", results=[report.results[0].replace(warnings=[])], groups=[])
    for name, format in FORMATS.items():
        marks = [
            format.write(passed.replace(results=[passed.results[0].replace(emulated=each)]), list)
            for each in (True, False)
        ]
        assert (b"emulated" in marks[0], marks[0] != marks[1]) == (True, True), name
    assert report.results[0].timing is None
    assert "not timed" in report.results[0].warnings[0]
    assert next(d for d in fleet.devices() if d.is_emulated).health == "healthy"


def test_a_real_device_comes_first(run):
    result = only(run(job_of(adds(1.0), RIGHT, target={"emulate": True})))
    assert (result.outcome, result.emulated) == ("passed", False)


def test_a_module_with_no_kernels_goes_to_the_machine_that_was_asked_for(run):
    source = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
    assert only(run(job_of(source, RIGHT | {"expect": RIGHT["inputs"]}, target=EMULATED))).emulated


def test_several_calls_are_refused_by_name(run):
    result = only(report := run(job_of(adds(1.0), {"calls": [RIGHT, RIGHT]}, target=EMULATED)))
    assert (result.code, "keep state across calls" in result.message) == ("unsupported", True)
    assert "compile" not in report.steps


def test_a_crash_is_the_programs(run):
    wild = {"inputs": ["4xf32=1 2 3 4", "2xi64=0 40000000000000"]}
    crashed = only(run(job_of(str(CASES / "lookup.mlir"), wild, target=EMULATED)))
    assert (crashed.outcome, crashed.owner, crashed.emulated) == ("crash", "program", True)


def test_the_reproducer_asks_for_the_runtime_and_then_shows_the_failure(
    run, fleet, fleet_home, tmp_path
):
    result = only(run(job_of(adds(1.0), RIGHT | {"expect": ["2xf32=2 4"]}, target=EMULATED)))
    fleet.reproduce(result.id, tmp_path / "repro")
    tool = next(fleet_home.glob(f"node/toolchains/*-aarch64/{RUNTIME}/iree-run-module"))
    runtime = " ".join([*emulator_command(USUAL_EMULATOR), str(tool)])
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    ended = [
        subprocess.run([tmp_path / "repro/repro.sh"], env=path | more, capture_output=True)
        for more in ({}, {"RUNTIME": runtime})
    ]
    assert [each.returncode for each in ended] == [2, 1]


def test_an_attached_emulator_has_its_own_cpu_and_tools(cli, run, fleet_home):
    run(job_of(adds(1.0), RIGHT, target=EMULATED))
    tools = next(fleet_home.glob(f"node/toolchains/*-aarch64/{RUNTIME}"))
    keys = f'name = "a53"\nvia = "qemu"\narch = "arm64"\ncpu = "cortex-a53"\ntools = "{tools}"'
    (cli.cwd / "attach.toml").write_text(f"[[device]]\n{keys}")
    (cli.cwd / "add.mlir").write_text(adds(1.0))
    targets = ("--target", "cpu:cortex-a53", "--target", "cpu:cortex-a76")
    old, new = cli.json("run", "add.mlir", *targets, "--emulate", "--attach", "attach.toml")[
        "results"
    ]
    assert (old["outcome"], old["emulated"], old["device_id"][-3:]) == ("ran", True, "a53")
    assert (new["outcome"], "a53 lacks dotprod" in new["message"]) == ("unplaceable", True)
    assert not list(cli.home.glob("node/toolchains/*"))


def test_a_machine_without_qemu_is_told_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    assert emulator_lack(USUAL_EMULATOR).endswith("apt install qemu-user-static")
