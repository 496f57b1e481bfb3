"""No form of a report says more, or shows less, than the job found."""

import io
from xml.etree import ElementTree

import pytest

from ireefleet import Report, Result
from ireefleet.reports.junit import junit_xml
from ireefleet.reports.printing import print_all
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.base.outcomes import FINE
from ireefleet_jobs.changes.diffing import diff_reports
from ireefleet_jobs.changes.gating import gated


def report_of(*outcomes, state="succeeded"):
    results = [
        Result(
            program=f"p{number}",
            case="main",
            target="cpu",
            outcome=outcome,
            step="verify",
            as_expected=outcome in FINE,
        )
        for number, outcome in enumerate(outcomes)
    ]
    return Report(job="j", name="n", state=state, steps={}, results=results)


@pytest.mark.parametrize(
    ("outcome", "state", "holds"),
    [
        ("passed", "succeeded", True),
        ("mismatch", "failed", False),
        ("lost", "failed", False),
        ("passed", "running", False),
        ("passed", "cancelled", False),
    ],
)
def test_a_report_is_true_only_if_its_job_passed(outcome, state, holds):
    assert bool(report_of(outcome, state=state)) is holds


def test_a_rematch_that_failed_still_counts_as_one():
    report = report_of("passed")
    assert diff_reports(report, report, retimed=report_of("crash", state="failed")).retimed_by


def test_a_cancelled_job_passes_no_gate_even_if_all_its_cases_verified():
    cancelled = report_of("passed", state="cancelled")
    gate = gated(cancelled, diff_reports(report_of("passed"), cancelled), ["broke"]).gate
    assert (gate.exit_status, "cancelled" in gate.message) == (3, True)


@pytest.mark.parametrize("outcome", ["passed", "mismatch"])
def test_a_pipe_gets_a_row_for_each_of_201_results(outcome):
    pipe = io.StringIO()
    print_all(render_report(report_of(*[outcome] * 201)), pipe)
    rows = [line.split()[:4] for line in pipe.getvalue().splitlines()[1:202]]
    assert rows == [[f"p{number}", "main", "cpu", outcome] for number in range(201)]


def junit_tags(report):
    cases = ElementTree.fromstring(junit_xml(report)).iter("testcase")
    return [[(e.tag, e.get("type")) for e in case if e.tag != "system-out"] for case in cases]


def test_junit_counts_only_a_checked_case_as_a_pass():
    assert junit_tags(report_of("passed", "ran", "over_limit")) == [
        [],
        [("skipped", "ran")],
        [("failure", "over_limit")],
    ]


def test_junit_of_an_unfinished_job_is_not_green():
    assert junit_tags(report_of("passed", state="running")) == [
        [],
        [("error", "the rest of the job")],
    ]
