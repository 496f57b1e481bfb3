"""Verdicts on timed cases. The test plays the node, so each sample is a recorded one."""

import math

import pytest
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of, only

from ireefleet import Timing
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.running import Benchmarked, Timed, Verified
from ireefleet_jobs.tensors.comparison import Metrics
from ireefleet_jobs.timing.comparison_jobs import compare_jobs, with_versions
from ireefleet_jobs.timing.speeds import estimate_median

pytestmark = pytest.mark.parametrize("database_url", [None], ids=["sqlite"])

SCATTER = (1.0, 1.02, 0.99, 1.01, 0.98, 1.0, 1.015, 0.985)
VERSIONS = {"old": {}, "new": {"flags": ["--iree-opt-level=O1"]}}


@pytest.fixture
def stage(store):
    return Stage(store)


def timed_job(**program):
    return job_of(adds(1.0), target=VMVX, program={"benchmark": {}, **program})


def timing_of(ms, is_noisy):
    samples = [ms * each for each in SCATTER]
    found = estimate_median(samples)
    figures = {"median_ms": found.median, "ci_low_ms": found.low, "ci_high_ms": found.high}
    return Timing(**figures, samples_ms=samples, is_noisy=is_noisy, heat="one")


def replaying(*runs, is_noisy=False):
    """Answers each benchmark with the next run: a time in ms for each of its entries."""
    left = list(runs)

    def answer(order):
        if order.request.step != "benchmark":
            return None
        return Benchmarked(entries=[Timed(timing=timing_of(ms, is_noisy)) for ms in left.pop(0)])

    answer.left = left
    return answer


def until_timing(stage, answer_for=lambda order: None):
    orders = []
    for _ in range(50):
        orders = stage.work(orders, answer_for)
        if any(order.request.step == "benchmark" for order in orders):
            return
    raise AssertionError("nothing was to be timed")


@pytest.mark.parametrize(
    ("runs", "is_noisy", "outcome"),
    [
        ([[9]], False, "passed"),
        ([[10.1]], False, "passed"),
        ([[11]], False, "over_limit"),
        ([[9]], True, "passed"),
        ([[30], [9]], True, "passed"),
        ([[30], [20]], True, "over_limit"),
    ],
)
def test_a_case_fails_if_its_whole_interval_is_over_its_golden_time(
    stage, submit, runs, is_noisy, outcome
):
    answer = replaying(*runs, is_noisy=is_noisy)
    report = stage.finish(submit(timed_job(golden_times={"vmvx": "10ms"})), answer)
    result = only(report)
    assert (result.outcome, result.timing.median_ms, answer.left) == (outcome, runs[0][0], [])
    assert report.exit_status == (outcome == "over_limit")


def test_golden_times_hold_for_each_version_that_is_compared(stage, submit):
    job = submit(with_versions(timed_job(golden_times={"vmvx": "10ms"}), VERSIONS))
    old, new = stage.finish(job, replaying([5, 20])).results
    assert (old.outcome, new.outcome, new.comparison.verdict) == ("passed", "over_limit", "slower")


def test_golden_times_hold_for_both_jobs_that_are_compared(store, submit):
    job = store.jobs.definition(submit(timed_job(golden_times={"vmvx": "10ms"})))[0]
    programs = compare_jobs(job, job, "old", {}).programs
    assert [each.golden_times for each in programs] == [{"vmvx@old": 0.01}, {"vmvx": 0.01}]


@pytest.mark.parametrize(
    ("runs", "is_noisy", "verdict"),
    [
        ([[10, 2.1]], False, "faster"),
        ([[10, 2.1], [10, 10]], True, "inconclusive"),
        ([[10, 10], [10, 20]], True, "inconclusive"),
        ([[10, 2.1], [10, 3]], True, "faster"),
    ],
)
def test_a_verdict_from_a_noisy_run_must_hold_in_a_second_one(
    stage, submit, runs, is_noisy, verdict
):
    answer = replaying(*runs, is_noisy=is_noisy)
    report = stage.finish(submit(with_versions(timed_job(), VERSIONS)), answer)
    comparison = report.results[1].comparison
    assert (comparison.verdict, answer.left) == (verdict, [])
    assert all(comparison.ci_low <= new / old <= comparison.ci_high for old, new in runs)


def test_a_sweep_ranks_no_pinned_module_against_one_that_serves_every_shape(
    stage, submit, tmp_path
):
    flags = [f"--iree-opt-level=O{level}" for level in (1, 2, 3)]
    (tmp_path / "net.onnx").write_bytes(b"\x08\x07")
    any_length = {"type": "?xf32"}
    dynamic = ({"name": "main", "inputs": [any_length], "outputs": [any_length]},)
    functions = type(IMPORTED)(functions=dynamic).functions

    def answer(order):
        request = order.request
        if request.step == "import":
            return IMPORTED.replace(functions=functions, digest=f"sha256:{request.route}")
        if request.step == "compile":
            (flag,) = set(flags) & set(request.flags)
            if flag == flags[2] and "sha256:stock" in request.files.values():
                return type(COMPILED)(failure=Failure.of(Fault.DIAGNOSTIC, "It needs a shape."))
            return COMPILED.replace(functions=functions, digest=f"sha256:{flag}")
        return replaying([12, 10, 1])(order)

    stage.restart(node(software={"iree 1": "a", "onnx": "b"}))
    case = {"inputs": ["2xf32=1"], "expect": ["2xf32=2"], "benchmark": {}}
    job = submit(job_of(tmp_path / "net.onnx", case, target=VMVX | {"sweep": [flags]}))
    slower, winner, pinned = stage.finish(job, answer).results
    assert [each.is_winner for each in (slower, winner, pinned)] == [False, True, False]
    assert winner.comparison.against == slower.column
    assert (pinned.timing.median_ms, pinned.comparison) == (1, None)


def test_a_case_that_verified_keeps_its_verdict_if_cancelled_and_a_retry_times_it(
    stage, store, submit
):
    job = submit(timed_job())
    until_timing(stage)
    store.jobs.cancel(job)
    report = store.views.report(job)
    assert (report.state, only(report).outcome, only(report).timing) == (
        "cancelled",
        "passed",
        None,
    )
    stage.step()
    store.jobs.retry(job)
    stage.restart()
    result = only(stage.finish(job, replaying([7])))
    assert (result.outcome, result.timing.median_ms, result.warnings) == ("passed", 7, [])


def test_a_failure_that_waits_for_its_rival_to_be_timed_survives_a_cancel(stage, store, submit):
    def fails_the_new_version(order):
        if order.request.step == "verify" and ".0001." in order.request.position:
            failure = Failure.of(Fault.WRONG_OUTPUT, "Wrong.")
            return Verified(failure=failure, metrics=Metrics(cosine=0.5, psnr=math.inf))
        return None

    job = submit(with_versions(timed_job(), VERSIONS))
    until_timing(stage, fails_the_new_version)
    store.jobs.cancel(job)
    assert [each.outcome for each in store.views.report(job).results] == ["passed", "mismatch"]
