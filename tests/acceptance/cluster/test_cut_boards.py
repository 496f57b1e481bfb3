"""Two boards, each in a network of its own, and one of them cut off."""

import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from boards import Board
from support import CASES, adds, eventually, job_of, only, require

from ireefleet import Fleet

pytestmark = pytest.mark.cluster

ARM_TOOLS = Path(sys.prefix, "aarch64/iree/_runtime_libs")


@pytest.fixture(scope="module")
def boards(tmp_path_factory):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    folder = tmp_path_factory.mktemp("lab")
    with (
        closing(Board(folder / "one", cpu="cortex-a76", subnet=1)) as one,
        closing(Board(folder / "two", cpu="cortex-a76", subnet=2)) as two,
    ):
        yield one, two


@pytest.fixture(scope="module")
def fleet(boards, tmp_path_factory):
    """These tests have no network, so the boards have their runtime already."""
    require(ARM_TOOLS.is_dir(), "the runtime for aarch64: make test-cluster")
    attach = tmp_path_factory.mktemp("node") / "boards.toml"
    attach.write_text("".join(board.entry(tools=str(ARM_TOOLS)) for board in boards))
    with Fleet(home=attach.with_name("home"), attach=attach) as fleet:
        yield fleet


def health_of(fleet, board):
    return next(each.health for each in fleet.devices() if each.name == board.name)


def test_a_job_spreads_over_both_and_survives_a_cut(fleet, boards):
    one, two = boards
    cases = [
        {"name": str(n), "inputs": [f"2xf32={n} 0"], "expect": [f"2xf32={n + 1} {n % 50 != 7:d}"]}
        for n in range(120)
    ]
    job = job_of(adds(1.0), *cases, target={"arch": "aarch64"})

    def verdicts(report):
        return [(r.case, r.outcome, r.owner, r.cause, r.is_flaky) for r in report.results]

    quiet = fleet.submit(job).wait(timeout=300)
    assert {each.device_id[-3:] for each in quiet.results} == {"one", "two"}
    assert [each.outcome for each in quiet.results].count("mismatch") == 3

    sessions, running = one.count("Starting"), fleet.submit(job)
    eventually(lambda: one.count("Starting") > sessions + 10)
    one.cut()
    assert verdicts(running.wait(timeout=300)) == verdicts(quiet)
    assert "device_error" in {each.code for each in fleet.logs(running.id)}
    eventually(lambda: health_of(fleet, one) == "offline")
    assert health_of(fleet, two) == "healthy"

    one.mend()
    eventually(lambda: health_of(fleet, one) == "healthy", 90)
    alone = job_of(adds(1.0), cases[0], target={"on": {"name": "one"}})
    assert only(fleet.submit(alone).wait(timeout=120)).outcome == "passed"


def test_a_board_that_is_cut_off_ends_what_it_was_running_by_itself(fleet, boards):
    source, board = (CASES / "spin.mlir").read_text().replace("@main", "@spin"), boards[1]
    limits = {"limits": {"run_timeout": "1h"}}
    job = job_of(source, {"inputs": ["i32=0"]}, target={"on": {"name": "two"}}, program=limits)
    running = fleet.submit(job)
    eventually(lambda: any("--function=spin" in each for each in board.work_in_progress()))
    board.cut()
    eventually(lambda: not board.work_in_progress(), 40)
    assert not running.report().results
    running.cancel()
