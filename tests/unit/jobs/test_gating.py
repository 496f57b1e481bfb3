"""The default gate lets nothing worse through, and never passes what it could not judge."""

from xml.etree import ElementTree

import pytest
from made_up import report, result, timed

from ireefleet import CompileCost, RunCost
from ireefleet.reports.diffs import render_diff
from ireefleet.reports.html import html_report
from ireefleet.reports.junit import junit_xml
from ireefleet.reports.markdown import markdown
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.changes.diffing import diff_reports
from ireefleet_jobs.changes.gating import gated
from ireefleet_jobs.results.changes import Comparison, Onset
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.results.setup import ProgramSetup, Setup

MIB = 1 << 20
FIVE = [result(program=name) for name in "abcde"]
KNOWN = result("mismatch", "known")


def gate(before, after, fail_on=("worse",), **options):
    later = report(*after)
    return gated(later, diff_reports(report(*before), later), fail_on, **options)


def costing(seconds=2, memory=200, peak=50, load=200, hardware="a CPU"):
    compile = CompileCost(seconds=seconds, peak_memory=memory * MIB, hardware=hardware)
    run = RunCost(peak_memory=peak * MIB, load_ms=load, hardware=hardware)
    return [result(artifact=f"{seconds}", compile=compile, run=run)]


WORSE = {
    "a new case fails": (FIVE, [*FIVE, result("mismatch", "f")], "1 added-failing"),
    "a program is renamed and broken": (FIVE, [*FIVE[1:], result("crash", "z")], "added-failing"),
    "a mismatch no longer compiles": ([KNOWN], [result("error", "known")], "1 failing-worse"),
    "a mismatch now crashes": ([KNOWN], [result("crash", "known")], "1 failing-worse"),
    "a check is dropped": (FIVE, [*FIVE[1:], result("ran", "a")], "1 no-longer-checked"),
    "four of five are gone": (FIVE, FIVE[:1], "4 mostly-removed"),
    "the job only compiles": (
        FIVE,
        [result("compiled", name, case=None) for name in "abcde"],
        "5 no-longer-checked",
    ),
    "a dynamic model is pinned": (
        [result()],
        [result(variant="1x8xi64", shapes="1x8xi64")],
        "1 broke",
    ),
    "another program fails": ([result("crash", "a")], [result("crash", "b")], "1 added-failing"),
    "no case is in common": (FIVE, [result(program=name) for name in "xy"], "5 mostly-removed"),
    "compiling takes longer": (costing(), costing(seconds=200), "1 compiles-slower"),
    "a larger compile takes twice as long": (costing(), costing(4, 320), "1 compiles-slower"),
    "compiling takes more memory": (costing(), costing(memory=4000), "1 compiles-in-more-memory"),
    "running takes more memory": (costing(), costing(peak=100), "1 more-memory"),
    "loading takes longer": (costing(), costing(load=500), "1 loads-slower"),
}


def tags_in_junit(gated_report):
    cases = ElementTree.fromstring(junit_xml(gated_report)).iter("testcase")
    return {
        case.get("name"): each.tag for case in cases for each in case if each.tag != "system-out"
    }


@pytest.mark.parametrize(("before", "after", "said"), WORSE.values(), ids=WORSE)
def test_what_is_worse_fails_the_gate_in_every_report(before, after, said):
    judged = gate(before, after)
    assert (judged.exit_status, said in judged.gate.message) == (1, True)
    assert "failure" in tags_in_junit(judged).values()
    assert "The gate fails" in markdown(judged)
    assert "gate failed" in html_report(judged, [])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (FIVE, FIVE[:3]),
        (FIVE, [*FIVE, result("mismatch", "listed", as_expected=True)]),
        ([KNOWN], [result("passed", "known", as_expected=False)]),
        ([result("error", "known")], [KNOWN]),
        ([result(variant="1x8xi64", shapes="1x8xi64")], [result()]),
        (costing(), costing(seconds=3.5, memory=350, peak=90, load=350)),
        (costing(), costing(seconds=0.2, memory=80, peak=5, load=20)),
        (costing(0.1, 20, 1, 1), costing(0.4, 80, 4, 50)),
        (costing(), costing(seconds=20, load=900, hardware="a slower CPU")),
        (costing(hardware=""), costing(seconds=9, hardware="")),
    ],
)
def test_what_is_no_worse_or_may_be_the_machines_doing_passes_in_every_report(before, after):
    judged = gate(before, after)
    assert judged.exit_status == 0
    assert not {"failure", "error"} & set(tags_in_junit(judged).values())
    assert "gate passed" in html_report(judged, [])


def test_each_cost_has_its_opposite():
    found = diff_reports(report(*costing()), report(*costing(0.2, 80, 5, 20)))
    assert [each.kind for each in found.changes] == [
        *("compiles-faster", "compiles-in-less-memory", "less-memory", "loads-faster")
    ]


@pytest.mark.parametrize("factor", [2.2, 1 / 2.2])
def test_what_a_shared_core_can_do_to_cpu_time_is_no_change_of_cost(factor):
    after = costing(seconds=2 * factor, load=200 * factor)
    assert diff_reports(report(*costing()), report(*after)).changes == []


def test_a_stated_list_means_what_it_says():
    dropped = [*FIVE[1:], result("ran", "a")]
    assert [gate(FIVE, dropped, [kind]).exit_status for kind in ("broke", "different")] == [0, 1]
    assert gate(costing(), costing(3.5, 320), ["compiles-slower"]).exit_status == 1
    assert gate(FIVE, FIVE[:1], []).exit_status == 0


@pytest.mark.parametrize(
    ("before", "after", "kind", "said"),
    [
        (FIVE, FIVE, "slower", "No case was timed"),
        ([timed(1, "old")], [timed(1.3, "new")], "slower", "Add --retime"),
        (FIVE, FIVE, "more-memory", "could show more-memory"),
        (costing(), costing(hardware="another"), "compiles-slower", "no like figures"),
        (FIVE, [result(program=name) for name in "xy"], "broke", "no case in common"),
        (FIVE, [*FIVE[1:], result("lost", "a")], "worse", "1 case could not be checked"),
    ],
)
def test_what_the_gate_was_asked_to_judge_and_could_not_is_no_pass(before, after, kind, said):
    judged = gate(before, after, [kind])
    assert (judged.exit_status, said in judged.gate.message) == (3, True)
    assert "error" in tags_in_junit(judged).values()


def test_the_same_code_is_never_slower_whatever_the_machine_did():
    assert gate([timed(1, "old")], [timed(2, "old")], ["slower"]).exit_status == 0


@pytest.mark.parametrize("jobs_of_the_branch", [2, 9])
def test_a_failure_that_the_baseline_had_is_not_dated_from_the_branch(jobs_of_the_branch):
    main = Onset(job="main", at="2026-03-01T03:00:00Z")
    branch = Onset(job="branch", at="2026-03-02T03:00:00Z", jobs=jobs_of_the_branch)
    judged = gate([KNOWN.replace(failing_since=main)], [KNOWN.replace(failing_since=branch)])
    assert [each.since.job for each in judged.diff.known] == ["main"]


def test_a_gate_on_other_outputs_does_not_pass_if_it_had_none_to_compare():
    old, new = result(artifact="old"), result(artifact="new")
    kept = [Output(type="f32", artifact="the same bytes")]
    for before in (old, old.replace(outputs=kept)):
        judged = gate([before], [new], ["different"])
        assert judged.exit_status == 3
        assert "1 case may differ" in judged.gate.message
        assert "--keep-outputs" in judged.gate.message
    with_outputs = ([each.replace(outputs=kept)] for each in (old, new))
    assert gate(*with_outputs, ["different"]).exit_status == 0
    assert gate([old], [old], ["different"]).exit_status == 0
    assert gate([old], [old.replace(toolchain="3.12.0")], ["different"]).exit_status == 3
    assert gate([old], [new]).exit_status == 0


def test_a_function_with_no_outputs_has_none_that_could_differ():
    setup = Setup(programs={"p": ProgramSetup(source="s", keeps_outputs=True)}, targets={})
    sides = (report(result(artifact=name)).replace(setup=setup) for name in ("old", "new"))
    assert diff_reports(*sides).exit_status("different") == 0


def test_a_known_failure_passes_and_stays_in_view_with_its_age():
    old = KNOWN.replace(failing_since=Onset(job="first", at="2026-03-01T03:00:00Z", jobs=4))
    judged = gate([old, *FIVE], [KNOWN, *FIVE])
    age = "mismatch at verify, in 5 jobs since job first of 2026-03-01"
    assert (judged.exit_status, tags_in_junit(judged)) == (0, {"known/main": "skipped"})
    terminal = "\n".join(line.text for line in render_diff(judged.diff))
    for text in (terminal, junit_xml(judged), html_report(judged, []), markdown(judged)):
        assert age in text.replace("\\", "")


def test_a_baseline_in_doubt_excuses_nothing_but_still_shows_what_is_worse():
    doubted = gate([KNOWN], [KNOWN], doubt="It is a stranger's.")
    assert (doubted.exit_status, tags_in_junit(doubted)) == (1, {"known/main": "failure"})
    assert "excuses no failure. It is a stranger's." in doubted.gate.message
    assert [gate(FIVE, each, doubt="So.").exit_status for each in (FIVE, FIVE[:1])] == [0, 1]


def test_running_jobs_pair_nothing_by_being_alone_and_never_say_that_nothing_changed():
    before, after = (report(each, state="running") for each in FIVE[:2])
    found = diff_reports(before, after)
    assert (found.compared, found.exit_status()) == (0, 4)
    assert not any("No result changed" in line.text for line in render_diff(found))


def test_a_note_on_one_comparison_names_its_program():
    figures = {"against": "a", "verdict": "same", "ratio": 1, "ci_low": 1, "ci_high": 1}
    twin, other = (
        result(program=name, comparison=Comparison(**figures, interleaved=True, note=note))
        for name, note in (("twin", "The modules are identical."), ("other", ""))
    )
    lines = [getattr(each, "text", "") for each in render_report(report(twin, other))]
    assert "twin/main on cpu: The modules are identical." in lines
