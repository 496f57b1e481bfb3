"""IREE's real CUDA driver on several stand-in GPUs: placement, checks, blame and locks."""

import json
import os
import re
import threading
from contextlib import closing

import pytest
from services import Server
from standin import MANY, Gpus, twice
from support import adds, apart, eventually, job_of, only, temporary_folder

from ireefleet import Fleet, Report, doctor
from ireefleet.base.settings import Settings
from ireefleet_workers.machine import locks

CUDA = {"device": "cuda"}


def doubling(size=64, *values):
    return [
        {"inputs": [f"{size}xf32={v}"], "expect": [f"{size}xf32={2 * v}"]} for v in values or [1]
    ]


def run(cli, gpus, *arguments):
    ran = cli("run", *arguments, "--json", "-", env=gpus.environment)
    return Report.model_validate_json(ran.stdout)


def health(devices):
    return {int(d.facts["index"]): d.health for d in devices if d.kind == "cuda"}


def verify_attempts(cli, reference):
    with Fleet(home=cli.home) as fleet:
        return [each.outcome for each in fleet.logs(reference) if each.step == "verify"]


@pytest.mark.parametrize("count", [4, 16])
def test_every_case_passes_at_the_first_try_and_every_gpu_is_used(
    cli, tmp_path, monkeypatch, count
):
    gpus = Gpus(tmp_path / "gpus", count)
    for name, value in gpus.environment.items():
        monkeypatch.setenv(name, value)
    with Fleet(home=cli.home) as fleet:
        fleet.check()  # Or a GPU whose check is seconds late would miss so short a job.
        report = fleet.submit(MANY).wait(600)
    assert [(r.outcome, r.arch, r.warnings) for r in report.results] == [
        ("passed", "sm_89", [])
    ] * 24
    assert verify_attempts(cli, report.job) == ["done"] * 24
    assert gpus.used() == set(range(count))
    assert set(gpus.fates()) == {"ran"}


def test_a_modules_memory_on_cuda_includes_its_inputs(cli, tmp_path):
    tensor_bytes = 4 << 20
    (tmp_path / "twice.mlir").write_text(twice(tensor_bytes // 4))
    result = only(run(cli, Gpus(tmp_path / "gpus", 1), "twice.mlir", "--target=cuda"))
    assert result.run.peak_memory == pytest.approx(2 * tensor_bytes, rel=0.01)


def test_doctor_calls_a_gpu_ok_only_if_it_passes_its_check(cli, tmp_path):
    gpus = Gpus(tmp_path / "gpus", 2)
    assert re.search(r"cuda +ok", cli("doctor", env=gpus.environment).stdout)
    gpus.strike(1, "wrong")
    examined = cli("doctor", env=gpus.environment)
    assert examined.returncode == 1
    assert re.search(r"cuda +broken .*failed the known-good suite", examined.stdout)


def test_doctor_does_not_call_a_gpu_ok_that_hangs(tmp_path, monkeypatch):
    gpus = Gpus(tmp_path / "gpus", 1)
    gpus.strike(0, "hung")
    for name, value in gpus.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(doctor, "_CHECK_PATIENCE", 3)
    with closing(doctor.examine(Settings(tmp_path / "home"), None)) as diagnoses:
        cuda = next(each for each in diagnoses if each.subject == "cuda")
    assert (cuda.status, "did not end" in cuda.detail) == ("broken", True)


def test_code_is_built_for_what_an_old_driver_loads(cli, tmp_path):
    gpus = Gpus(tmp_path / "gpus", 1, cuda_version=12020)
    (tmp_path / "twice.mlir").write_text(twice(64))
    results = run(cli, gpus, "twice.mlir", "--target=cuda", "--target=cuda:sm_89").results
    assert [(result.outcome, result.arch) for result in results] == [("ran", "sm_89")] * 2
    assert all("+ptx82" in result.warnings[0] for result in results)

    cli("run", "twice.mlir", "--target=cuda:sm_89", "--compile-only", "--out=out")
    ready = only(run(cli, gpus, next(tmp_path.glob("out/*.vmfb"))))
    assert ready.outcome == "unplaceable"
    assert "CUDA 12.2, which does not load the module's PTX 8.4" in ready.message


@pytest.mark.parametrize("shortage", ["memory", "exclusive"])
def test_a_case_that_fits_only_alone_is_tried_alone(cli, tmp_path, shortage):
    """The runner of the GPU's check is still there, and there is no room for another."""
    gpus = Gpus(tmp_path / "gpus", 1, mebibytes=12 if shortage == "memory" else 64)
    gpus.strike(0, shortage)
    programs = [
        {"name": name, "source": twice(size), "case": doubling(size)}
        for name, size in (("fits", 64), ("too_large", 32 << 20))
    ]
    (tmp_path / "job.json").write_text(json.dumps({"target": [CUDA], "program": programs}))
    fits, too_large = run(cli, gpus, "job.json").results
    assert (fits.outcome, fits.warnings, too_large.code) == ("passed", [], "memory_refused")
    assert verify_attempts(cli, fits.id) == ["out_of_memory", "done"]
    assert verify_attempts(cli, too_large.id)[:2] == ["out_of_memory"] * 2
    assert "quarantined" not in cli("devices", env=gpus.environment).stdout


class TestOnAServerWithFourGpus:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tmp_path_factory):
        gpus = Gpus((folder := tmp_path_factory.mktemp("served")) / "gpus", 4)
        with Server(folder / "home", env=gpus.environment) as server, server.fleet() as fleet:
            yield gpus, fleet, server

    @pytest.fixture
    def gpus(self, served):
        gpus, fleet, _ = served
        eventually(lambda: list(health(fleet.devices()).values()) == ["healthy"] * 4, pause=0.2)
        gpus.forget_launches()
        yield gpus
        for index in range(4):
            gpus.mend(index)
        fleet.restore(f"{fleet.nodes()[0].name}/cuda")
        fleet.check()

    @pytest.fixture
    def fleet(self, served):
        return served[1]

    @pytest.mark.parametrize("fault", ["wrong", "lost"])
    def test_the_faulty_one_is_quarantined_and_the_job_passes(self, gpus, fleet, fault):
        gpus.strike(2, fault)
        results = fleet.submit(MANY).wait(120).results
        assert [result.outcome for result in results] == ["passed"] * 24
        assert any("now in quarantine" in text for result in results for text in result.warnings)
        assert health(fleet.devices()) == {
            0: "healthy",
            1: "healthy",
            2: "quarantined",
            3: "healthy",
        }

    def test_one_that_another_program_has_filled_is_busy_and_not_broken(self, gpus, fleet):
        gpus.fill(1)
        assert [result.outcome for result in fleet.submit(MANY).wait(120).results] == [
            "passed"
        ] * 24
        (full,) = (d for d in fleet.check() if d.kind == "cuda" and d.facts["index"] == "1")
        assert "It is busy" in full.evidence
        assert "quarantined" not in health(fleet.devices()).values()
        assert gpus.used() == {0, 2, 3}

    def test_a_wrong_expectation_fails_everywhere_and_blames_no_gpu(self, gpus, fleet):
        case = {"inputs": ["64xf32=1"], "expect": ["64xf32=3"]}
        result = only(fleet.submit(job_of(twice(64), case, target=CUDA)).wait(120))
        assert (result.outcome, result.blame, result.owner) == ("mismatch", "everywhere", "program")
        assert len(gpus.used()) == 2
        assert set(health(fleet.devices()).values()) == {"healthy"}

    def test_one_that_hangs_costs_only_its_own_work(self, gpus, fleet):
        gpus.strike(0, "hung")
        limits = {"run_timeout": "10m"}
        job = fleet.submit(
            job_of(twice(64), *doubling(64, *range(200)), target=CUDA, limits=limits)
        )
        eventually(lambda: gpus.fates()["hung"])
        on_the_cpu = fleet.submit(job_of(adds(13.0), *[{"inputs": ["2xf32=1"]}] * 8)).wait(120)
        assert [result.outcome for result in on_the_cpu.results] == ["ran"] * 8
        eventually(lambda: len(job.report().results) == 200 - gpus.fates()["hung"], pause=0.2)
        assert gpus.fates()["hung"] <= fleet.nodes()[0].slots_per_gpu
        job.cancel()

    def test_a_benchmark_waits_for_its_own_gpu_and_for_no_other(self, served, gpus, monkeypatch):
        _, fleet, server = served
        monkeypatch.setenv("IREEFLEET_LOCKS", temporary_folder(server.home))
        first = next(d for d in fleet.devices() if d.kind == "cuda" and d.facts["index"] == "0")
        timed = doubling()[0] | {"benchmark": {"time": 0.05}}

        def timed_on(index):
            return fleet.submit(job_of(twice(64), timed, target=CUDA | {"on": {"index": index}}))

        with locks.holding(first.physical, alone=False, aborted=threading.Event()):
            assert only(timed_on("1").wait(120)).timing
            waiting = timed_on("0")
            eventually(lambda: f"needs GPU {first.physical}" in waiting.progress().waiting)
        assert only(waiting.wait(120)).timing


def test_a_gpu_that_hangs_leaves_a_nodes_only_slot_and_its_cpu_to_other_work(
    cli, tmp_path, monkeypatch
):
    gpus = Gpus(tmp_path / "gpus", 1)
    for name, value in (gpus.environment | apart(cli.home)).items():
        monkeypatch.setenv(name, value)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        with Fleet(home=cli.home) as fleet:
            fleet.check()
            gpus.strike(0, "hung")
            limits = {"run_timeout": "10m"}
            hung = fleet.submit(job_of(twice(64), *doubling(), target=CUDA, limits=limits))
            eventually(lambda: gpus.fates()["hung"])
            timed = {"inputs": ["2xf32=1"], "benchmark": {"time": 0.05}}
            assert only(fleet.submit(job_of(adds(1.0), timed)).wait(120)).timing
            assert (fleet.nodes()[0].slots, hung.state) == (1, "running")
    finally:
        os.sched_setaffinity(0, cores)
