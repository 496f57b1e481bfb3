"""Trends, baselines and histories all follow a job's line of history."""

import time

import pytest
from made_up import timed
from nightlies import Nightlies
from support import only

from ireefleet.store import garbage
from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.results.administration import Retention, User
from ireefleet_jobs.results.filters import CaseFilter, JobFilter

MAIN = {"branch": "main"}


@pytest.fixture
def run(store, settings):
    return Nightlies(store, settings)


def test_a_baseline_is_the_latest_earlier_job_of_the_line_that_has_verdicts(run, store, submit):
    assert run.gate(run(branch="fix")).gate.baseline is None
    run(**MAIN)
    own = run("mismatch", **MAIN)
    run(by="other", **MAIN)
    run(pull_request="7", **MAIN)
    run({"q": "passed"}, name="another suite", **MAIN)
    run("unplaceable", **MAIN)
    run(state="cancelled", **MAIN)
    run(state="running", **MAIN)
    assert run.gate(run(branch="fix")).diff.before == own
    assert run.gate(run(branch="fix"), MAIN | {"suite": "x"}).diff is None


def test_another_users_job_excuses_a_failure_only_if_they_speak_for_the_branch(run, store):
    nightly = run({"known": "mismatch", "p": "passed"}, by="ci", **MAIN)
    run({"known": "mismatch", "p": "crash"}, by="mallory", **MAIN)
    broken = run({"known": "mismatch", "p": "crash"}, branch="fix")
    sound = run({"known": "mismatch", "p": "passed"}, branch="fix")
    assert [run.gate(job).exit_status for job in (broken, sound)] == [1, 1]
    assert "--speaks-for main" in run.gate(broken).gate.message

    store.tokens.add(User(name="ci", speaks_for="main"), "secret")
    run({"known": "mismatch", "p": "crash"}, **MAIN)
    broken = run({"known": "mismatch", "p": "crash"}, branch="fix")
    judged = [run.gate(job) for job in (broken, sound)]
    assert [(each.exit_status, each.diff.before) for each in judged] == [(1, nightly), (0, nightly)]
    assert store.tokens.users()[0].speaks_for == ("main",)
    store.tokens.revoke("ci")
    assert not run.gate(sound).gate.excuses_failures


def test_two_suites_that_share_a_branch_and_a_program_stay_apart(run):
    ours = run({"shared": "passed", "ours": "passed"}, name="ours", **MAIN)
    theirs = run({"shared": "passed", "theirs": "passed"}, name="theirs", **MAIN)
    judged = run.gate(run({"shared": "passed", "ours": "crash"}, name="ours"), fail_on="broke")
    assert (judged.exit_status, judged.diff.before) == (1, ours)
    assert (run.report(theirs).previous, run.gate(theirs).diff) == (None, None)


def test_a_suite_goes_on_in_another_checkout_but_a_namesake_does_not_join_it(run):
    both = {"a": "mismatch", "b": "passed"}
    first = run(both, origin="/one/models", source="same", **MAIN)
    moved = run(both, origin="/two/models", source="same", **MAIN)
    namesake = run(both, origin="/other/models", **MAIN)
    assert [run.report(job).previous for job in (moved, namesake)] == [first, None]
    assert "the same --name" in run.gate(namesake).gate.message
    renamed = run.gate(run(both, name="request 7", source="same"))
    assert (renamed.exit_status, renamed.diff.before) == (0, moved)
    assert run.gate(run(both, name="edited"), "request 7").exit_status == 0


def test_a_board_and_the_nodes_cpu_are_two_lines_and_a_new_target_continues_one(run):
    here = run(**MAIN)
    board = run("crash", targets=[{"on": {"name": "pi5"}}], **MAIN)
    again = run("crash", **MAIN)
    wider = run("crash", targets=[{}, {"device": "vulkan"}], **MAIN)
    assert [run.report(job).previous for job in (board, again, wider)] == [None, here, again]
    (history,) = run.store.history.verdicts(CaseFilter(name="p", target="cpu"), "", near=again)
    assert [each.job for each in history.runs] == [here, again, wider]


def test_the_order_is_the_stores_and_not_the_clocks(run, store, monkeypatch):
    run("mismatch", **MAIN)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now - 3600)
    mended = run(**MAIN)
    judged = run.gate(broken := run("mismatch", branch="fix"))
    assert (judged.exit_status, judged.diff.before) == (1, mended)
    assert store.views.find("nightly") == broken


def test_a_failure_is_new_on_main_though_another_branch_had_it_first(run):
    run(**MAIN)
    run("crash", branch="dev")
    request = run("crash", branch="dev", base="main", pull_request="1")
    first, second = run("crash", **MAIN), run("crash", **MAIN)
    results = [only(run.report(job)) for job in (request, first, second)]
    assert [each.trend for each in results] == ["new", "new", "known"]
    assert (results[2].failing_since.job, results[2].failing_since.jobs) == (first, 2)


def test_a_merge_queues_job_knows_its_bases_failures_and_is_not_kept(run, store):
    main = run("crash", **MAIN)
    queued = run("crash", base="main", pull_request="12")
    assert only(run.report(queued)).trend == "known"
    run("crash", branch="gh-readonly-queue/main/pr-13-abc")
    garbage.collect(store, Retention(results_older_than=0))
    assert [job.id for job in store.views.latest(JobFilter())] == [main]


def test_a_change_of_toolchain_is_shown_within_the_line(run):
    run(toolchain="3.12.0", **MAIN)
    report = run.report(run("crash", **MAIN))
    assert (only(report).trend, report.previous_toolchain) == ("new", "3.12.0")
    assert "The toolchain changed there from 3.12.0 to 3.14.0" in run.history().finding


def test_each_job_of_a_matrix_is_held_against_its_like_in_the_commit_before(run):
    def matrix(commit, outcome):
        labels = MAIN | {"commit": commit, "run": commit}
        return run(outcome, **labels), run("crash", toolchain="3.12.0", **labels)

    before, after = matrix("a", "passed"), matrix("b", "crash")
    assert tuple(run.report(job).previous for job in after) == before
    assert [run.gate(job).exit_status for job in after] == [1, 0]


def test_a_rerun_stays_with_its_commit_and_does_not_excuse_itself(run):
    good = run(commit="a", run="1", **MAIN)
    first = run("crash", commit="b", run="2", **MAIN)
    again = run("crash", commit="b", run="2", **MAIN)
    old = run(commit="a", run="1", **MAIN)
    assert (run.gate(again).exit_status, run.gate(again).diff.before) == (1, good)
    assert only(run.report(old)).trend is None
    history = run.history()
    assert [each.job for each in history.runs] == [good, old, first, again]
    assert history.failing_since.job == first
    assert run.gate(run("crash", branch="fix")).diff.before == again


def test_after_a_rollback_the_abandoned_commit_excuses_nothing(run):
    run(commit="a", run="1", **MAIN)
    run("crash", commit="b", run="2", **MAIN)
    restored = run(commit="a", run="3", **MAIN)
    judged = run.gate(run("crash", branch="fix"))
    assert (judged.exit_status, judged.diff.before) == (1, restored)
    assert run.history().failing_since is None


def test_main_excuses_no_failure_of_a_pull_request_for_another_branch(run):
    run("crash", **MAIN)
    judged = run.gate(run("crash", base="release", pull_request="1"))
    assert (judged.exit_status, "This job is for release" in judged.gate.message) == (1, True)


def test_a_job_that_ends_late_takes_its_place_in_the_later_ones_trends(run):
    run(**MAIN)
    slow, quick = run("crash", state="running", **MAIN), run("crash", **MAIN)
    assert only(run.report(quick)).trend == "new"
    run.end(slow)
    result = only(run.report(quick))
    assert (result.trend, result.failing_since.job) == ("known", slow)


def test_a_failures_age_outlives_the_jobs_that_retention_removed(run, store):
    first = run("crash", **MAIN)
    for _ in range(3):
        run.report(run("crash", **MAIN))
        garbage.collect(store, Retention(results_older_than=0))
    since = only(run.report(run("crash", **MAIN))).failing_since
    assert (since.job, since.jobs) == (first, 5)
    assert f"since job {first}" in run.history().finding


def test_a_case_fails_since_the_first_job_of_its_branch_whatever_came_between(store, finish):
    finish(fault="crash", **MAIN)
    good = finish(commit="a", **MAIN)
    first = finish(fault="refused", step="import", commit="b", **MAIN)
    finish(fault="unsupported", **MAIN)
    finish(by="other", **MAIN)
    finish(fault="wrong_output", **MAIN)
    finish(branch="fix")
    for name in ("p", "p/main"):
        history, fixed, others = store.history.verdicts(CaseFilter(name=name), "someone")
        outcomes = ["crash", "passed", "error", "unplaceable", "mismatch"]
        assert [run.outcome for run in history.runs] == outcomes
        assert (history.last_good.job, history.failing_since.job) == (good, first)
        assert f"since job {first} (branch=main commit=b)" in history.finding
        assert (fixed.branch, fixed.failing_since, others.submitter) == ("fix", None, "other")
    (fixed,) = store.history.verdicts(CaseFilter(name="p", label="branch=fix"), "someone")
    assert len(fixed.runs) == 1
    assert store.history.verdicts(CaseFilter(name="p/other"), "someone") == []


def test_a_source_that_never_parsed_has_a_history_under_its_programs_name(store, finish):
    for _ in range(2):
        finish(fault="crash", step="import")
    (history,) = store.history.verdicts(CaseFilter(name="p"), "someone")
    assert (history.name, len(history.runs)) == ("p", 2)


@pytest.mark.parametrize(
    ("first", "second", "trend"),
    [
        ({}, {"outcomes": "mismatch"}, "flaky"),
        ({"outcomes": "crash"}, {}, "flaky"),
        ({"outcomes": "crash"}, {"outcomes": "skipped"}, None),
        ({}, {"outcomes": "mismatch", "source": "edited"}, "new"),
        ({}, {"outcomes": "mismatch", "toolchain": "3.12.0"}, "new"),
        ({}, {"outcomes": "mismatch", "fields": {"device_id": "another"}}, "new"),
        ({"outcomes": "error", "fields": {"step": "import"}}, {}, "fixed"),
        ({"outcomes": "error", "fields": {"step": "reference"}}, {}, "fixed"),
    ],
)
def test_flaky_means_one_thing_in_a_result_its_trend_and_its_history(run, first, second, trend):
    run(**{"source": "same"} | first)
    result = only(run.report(run(**{"source": "same"} | second)))
    assert (result.trend, result.is_flaky) == (trend, trend == "flaky")
    assert run.history().flaky == (trend == "flaky")


def test_a_case_that_passes_at_its_retry_is_flaky(store, submit, finish):
    job = finish(fault=Fault.WRONG_OUTPUT)
    assert only(store.views.report(job)).trend is None
    store.jobs.retry(job)
    assert only(finish.stage.finish(job)).trend == "flaky"


def test_a_series_of_times_has_only_its_own_lines_jobs_and_anybody_sees_it(run, store):
    def time_it(ms, **labels):
        return run(fields={"timing": timed(ms, "").timing}, **{"by": "ci"} | labels)

    main = [time_it(ms, **MAIN) for ms in [1.4] * 4 + [165] * 2]
    for number in range(3):
        time_it(1.4, pull_request=f"{number}", base="main", **MAIN)
        time_it(1.4, branch="dev")
    main += [time_it(165, **MAIN)]
    time_it(9, by="someone")
    own, nightly, dev = store.history.times(CaseFilter(name="p"), "someone")
    assert (own.submitter, dev.branch, [each.job for each in nightly.points]) == (
        "someone",
        "dev",
        main,
    )
    assert nightly.finding == f"It shifted: 118× the time from job {main[4]} on."


def test_a_job_that_times_two_others_is_in_no_line_and_no_menu(run, store):
    plain = run()
    run({"p@8604a3": "passed"}, fields={"timing": timed(1, "").timing}, rematch_of="a b")
    assert (store.history.programs(), store.history.programs(are_timed=True)) == (["p"], [])
    assert store.lines.latest() == plain


def test_jobs_are_listed_by_all_of_their_labels_and_by_age(store, finish):
    both, one = finish(kind="50% 'x'", **MAIN), finish(**MAIN)

    def listed(**wanted):
        return [job.id for job in store.views.latest(JobFilter.of(wanted))]

    assert listed(label="branch=main", since="1h") == [one, both]
    assert listed(label=["branch=main", "kind=50% 'x'"]) == [both]
    assert listed(label="kind=%") == listed(older_than="1h") == listed(since=0) == []
    assert store.views.report(both).labels == {"branch": "main", "kind": "50% 'x'"}
