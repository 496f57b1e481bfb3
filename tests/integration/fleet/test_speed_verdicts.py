"""Verdicts on speed, from recorded samples."""

import pytest
import recorded_times
from support import job_of, matmul

from ireefleet import Fleet, NotFoundError, RequestError
from ireefleet_jobs.timing.speeds import compare_recorded

pytestmark = pytest.mark.slow


QUICK = {"time": "30ms"}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in recorded_times.ENVIRONMENT.items():
            patch.setenv(name, value)
        with Fleet(home=tmp_path_factory.mktemp("timed"), executor="local") as fleet:
            yield fleet


@pytest.fixture(scope="module")
def run(fleet):
    return lambda job: fleet.submit(job).wait(timeout=600)


def test_two_jobs_are_timed_again_in_turns_and_each_joins_the_history(fleet, run):
    program = {"name": "growing", "benchmark": QUICK | {"threads": 1}}
    before, after = (run(job_of(matmul(rows), program=program)) for rows in (8, 1024))
    comparison = fleet.compare(before.job, after.job).wait().results[1].comparison
    assert (comparison.interleaved, comparison.verdict) == (True, "slower")
    assert compare_recorded(before, after, 0.05).results[0].comparison.verdict == "faster"
    (series,) = fleet.history("growing/main")
    assert [point.job for point in series.points][:2] == [before.job, after.job]
    assert series.finding.endswith(f"from job {after.job} on, not yet confirmed.")
    with pytest.raises(NotFoundError, match="Did you mean 'growing'"):
        fleet.history("growin")


def test_compare_can_fail_a_build_for_a_regression(fleet_cli, tmp_path):
    for name, rows in (("old", 8), ("new", 1024)):
        (tmp_path / f"{name}.mlir").write_text(matmul(rows))
    compared = fleet_cli(
        "compare", "old.mlir", "new.mlir", "--time=50ms", "--threads=1", "--fail-if-slower"
    )
    assert (compared.returncode, "slower: " in compared.stdout) == (1, True)
    assert "Too little" in fleet_cli("history", "new").stdout
    assert "nothing to compare" in fleet_cli("compare", "old.mlir").stderr


def test_retiming_settles_the_timed_cases_in_turns_and_leaves_histories_alone(fleet):
    def run(rows):
        timed = {"name": "timed", "benchmark": {"time": "50ms", "threads": 1}}
        program = {"name": "retimed"}
        return fleet.submit(
            job_of(matmul(rows, 64), timed, {"name": "not"}, program=program)
        ).wait()

    before, after = run(256), run(1024)
    diff = fleet.diff(before, after, retime=True, budget="2s")
    (time,) = diff.times
    assert (time.case, time.comparison.interleaved) == ("timed", True)
    assert [each.case for each in diff.of_kind("slower")] == ["timed"]
    assert len(fleet.job(diff.retimed_by).report().results) == 2
    assert len(fleet.history("retimed")[0].points) == 2
    assert [len(each.runs) for each in fleet.case_history("retimed")] == [2, 2]
    assert fleet.diff(before.job, after.job).retimed_by == diff.retimed_by
    with pytest.raises(RequestError, match="would mean 500%"):
        fleet.diff(before, after, threshold="5")
    stranger = before.replace(job="0123456789ab")
    assert fleet.gate(after, stranger, retime=True).exit_status == 3
