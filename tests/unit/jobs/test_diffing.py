import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import report, result, timed

from ireefleet import CompileCost, Output, RequestError
from ireefleet.reports.diffs import render_diff
from ireefleet.reports.markdown import diff_markdown
from ireefleet_jobs.changes.diffing import diff_reports
from ireefleet_jobs.changes.gating import gated
from ireefleet_jobs.changes.retiming import doubtful_pairs


def diff(before, after, **options):
    return diff_reports(report(*before), report(*after, **options))


def changes(before, after):
    return [(each.kind, each.label) for each in diff(before, after).changes]


@pytest.mark.parametrize(
    ("was", "now", "kinds", "unchecked", "status"),
    [
        ("passed", "passed", [], 0, 0),
        ("passed", "mismatch", ["broke"], 0, 1),
        ("compiled", "error", ["broke"], 0, 1),
        ("error", "compiled", ["fixed"], 0, 0),
        ("mismatch", "passed", ["fixed"], 0, 0),
        ("mismatch", "mismatch", [], 0, 0),
        ("mismatch", "error", ["failing-worse"], 0, 1),
        ("mismatch", "crash", ["failing-worse"], 0, 1),
        ("error", "timeout", ["failing-worse"], 0, 1),
        ("error", "mismatch", ["different"], 0, 0),
        ("passed", "ran", ["no-longer-checked"], 0, 1),
        ("mismatch", "ran", ["no-longer-checked"], 0, 1),
        ("passed", "compiled", ["no-longer-checked"], 0, 1),
        ("ran", "passed", ["different"], 0, 0),
        ("passed", "skipped", ["removed"], 0, 1),
        ("skipped", "passed", ["added"], 0, 0),
        ("skipped", "crash", ["added"], 0, 1),
        ("compiled", "passed", [], 0, 0),
        ("compiled", "mismatch", [], 1, 3),  # Nobody knows whether it ran before.
        ("mismatch", "compiled", ["no-longer-checked"], 0, 1),
        ("passed", "lost", [], 1, 3),
        ("mismatch", "cancelled", [], 1, 3),
        ("unplaceable", "passed", [], 0, 0),
        ("internal_error", "crash", [], 1, 3),
    ],
)
def test_only_two_verdicts_make_a_change(was, now, kinds, unchecked, status):
    found = diff([result(was)], [result(now)])
    assert [each.kind for each in found.changes] == kinds
    assert (len(found.unchecked), found.exit_status()) == (unchecked, status)


@pytest.mark.parametrize("names", [[None], ["case", "case-2"]])
def test_a_program_that_stops_compiling_broke_in_each_case_and_is_never_removed(names):
    good = [result(case="f"), result(case="g"), result(program="other")]
    bad = [*(result("error", case=name) for name in names), result(program="other")]
    assert changes(good, bad) == [("broke", "p/f on cpu"), ("broke", "p/g on cpu")]
    assert changes(bad, good) == [("fixed", "p/f on cpu"), ("fixed", "p/g on cpu")]


def test_a_lone_program_or_target_pairs_whatever_its_name_but_not_one_of_several():
    one = result(program="v1", case="v1")
    other = result("crash", program="v2", case="v2", target="vulkan")
    assert changes([one], [other]) == [("broke", "v2 on vulkan")]
    assert [kind for kind, _ in changes([one, result()], [other])] == ["removed"] * 2 + ["added"]


def test_renaming_cases_hides_no_break():
    assert changes([result()], [result("crash", case="new")]) == [("broke", "p/new on cpu")]
    two = [result(case="f"), result(case="g")]
    assert [kind for kind, _ in changes(two, [two[0], result(case="h")])] == ["removed", "added"]
    renamed = diff(two, [result("error", case=name) for name in "xy"])
    assert renamed.objections(["worse"]) == {"added-failing": 2, "mostly-removed": 2}


def test_another_route_is_the_same_case_but_another_variant_of_a_sweep_is_not():
    swept = [result(variant="features=+avx2"), result(variant="default")]
    pinned = [result("crash", variant="features=+avx2+i64+2x3xf32", shapes="i64+2x3xf32"), swept[1]]
    assert changes(swept, pinned) == [("broke", "p/main on cpu [features=+avx2]")]


def test_a_spread_case_pairs_by_device_and_a_failure_before_any_device_with_each():
    gpus = [result(device_id="a"), result("mismatch", device_id="b")]
    assert changes(gpus, gpus[::-1]) == []
    assert changes(gpus, gpus[:1]) == [("removed", "p/main on cpu (b)")]
    assert [kind for kind, _ in changes(gpus, [result("error")])] == ["broke", "failing-worse"]


def test_what_an_unfinished_job_lacks_is_not_removed():
    found = diff([result(), result(program="q")], [result()], state="running")
    assert (found.changes, len(found.unchecked), found.exit_status()) == ([], 1, 4)


def test_causes_outputs_sizes_and_dispatches_are_changes_and_a_module_is_named_once():
    def side(cause, values, size, dispatches):
        cost = CompileCost(seconds=size, peak_memory=size, size=size, dispatches=dispatches)
        output = Output(name="output 0", type="2xf32", artifact=values, values=values)
        module = {"compile": cost, "artifact": str(size)}
        return [
            result("ran", case="a", outputs=[output], **module),
            result("crash", case="b", cause=cause, **module),
        ]

    found = diff(side("x", "1 2", 1000, 1), side("y", "1 3", 2000, 2))
    assert [(each.kind, each.detail) for each in found.changes] == [
        ("different", "was crash at verify: x; now: y"),
        ("different", "output 0 was 1 2, and is 1 3"),
        ("larger", "the module was 1000 B, now 1.95 KiB (2.00×)"),
        ("dispatches", "the number of dispatches was 1, now 2"),
    ]
    assert changes(side("x", "1", 1000, 1), side("x", "1", 1020, 1)) == []


@pytest.mark.parametrize(
    ("after", "verdict", "is_timed_again"),
    [
        (timed(2, "new"), "slower", True),
        (timed(0.5, "new"), "faster", True),
        (timed(1.3, "new"), "inconclusive", True),
        (timed(1.01, "new"), "same", True),
        (timed(1.01, "old"), "same", False),
        (timed(2, "old"), "inconclusive", True),
        (timed(2, "new", is_noisy=True), "inconclusive", True),
        (timed(20, "new", is_noisy=True), "slower", True),
        (timed(2, "new", hardware="other"), "inconclusive", True),
    ],
)
def test_recorded_times_count_only_if_quiet_alike_and_of_other_code(after, verdict, is_timed_again):
    found = diff([before := timed(1, "old")], [after])
    assert found.times[0].comparison.verdict == verdict
    assert [each.kind for each in found.changes] == [verdict] * (verdict in ("slower", "faster"))
    assert bool(doubtful_pairs(report(before), report(after), 0.05)) == is_timed_again


def test_a_time_that_could_not_be_taken_again_is_not_passed_over():
    sides = report(timed(1, "old")), report(timed(1, "new"))
    found = diff_reports(*sides, retimed=report(result("unplaceable")))
    assert found.exit_status("slower") == 3


def test_an_added_failure_fails_the_gate_unless_a_stated_list_leaves_it_out():
    before, after = report(result(), result(program="q")), report(result(), result("crash", "r"))
    found = diff_reports(before, after)
    assert [gated(after, found, [k]).exit_status for k in ("broke", "added-failing")] == [0, 1]
    with pytest.raises(RequestError, match="Did you mean 'slower'"):
        found.exit_status("broke,slow")


def test_every_removed_case_is_listed_and_names_stay_text():
    many = [result(program=f"<b>|[x](y)\x1b{n}") for n in range(300)]
    found = diff([result(), *many], [result()])
    text = diff_markdown(found)
    assert text.count("was passed") == 300
    assert not {"<", "[", "\x1b"} & set(text)
    assert sum("was passed" in line.text for line in render_diff(found)) == 300


_SIDES = st.dictionaries(
    st.tuples(st.sampled_from("pq"), st.sampled_from(["f", "g", "case"]), st.sampled_from("st")),
    st.sampled_from(["passed", "ran", "mismatch", "error", "skipped"]),
).map(lambda outcomes: [result(outcome, *names) for names, outcome in outcomes.items()])


@given(_SIDES, _SIDES)
def test_a_diff_backwards_is_its_mirror_and_a_job_equals_itself(before, after):
    mirror = {"broke": "fixed", "added": "removed", "different": "different"}
    mirror |= {value: key for key, value in mirror.items()}

    def found(*sides):
        """A change between two failures or to a weaker check has no mirror of its own kind."""
        changes = diff(*sides).changes
        lopsided = {"mismatch at verify", "error at compile", "ran"}
        return {
            (c.kind if c.kind in mirror else "different", c.before, c.after)
            for c in changes
            if not {c.was, c.now} <= lopsided
        }

    forwards = {(mirror[kind], new, old) for kind, old, new in found(before, after)}
    assert forwards == found(after, before)
    assert changes(after, after[::-1]) == []
