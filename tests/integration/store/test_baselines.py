from stage import VMVX
from support import adds, job_of

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.results.administration import CaseFilter, JobFilter

MAIN = {"branch": "main"}


def test_a_baseline_is_the_latest_earlier_job_with_verdicts_and_the_users_own_first(
    store, submit, finish
):
    def baseline(user="someone", labels=MAIN):
        return store.baselines.find(finish(branch="fix"), user, labels)

    assert baseline() is None
    finish(**MAIN)
    own = finish(fault="wrong_output", **MAIN)
    others = finish(by="other", **MAIN)
    finish(pull_request="7", **MAIN)
    finish("another suite", **MAIN)
    finish(fault="unsupported", **MAIN)
    store.jobs.cancel(submit(job_of(adds(1.0), program={"name": "p"}, labels=MAIN)))
    submit(job_of(adds(1.0), target=VMVX, labels=MAIN), via_server=True)
    assert (baseline(), baseline("other"), baseline("third")) == (own, others, others)
    assert baseline(labels=MAIN | {"suite": "x"}) is None
    assert store.baselines.find(others, "other", MAIN) == own


def test_jobs_are_listed_by_all_of_their_labels_and_by_age(store, finish):
    both, one = finish(kind="50% 'x'", **MAIN), finish(**MAIN)

    def listed(**wanted):
        return [job.id for job in store.views.latest(JobFilter.of(wanted))]

    assert listed(label="branch=main", since="1h") == [one, both]
    assert listed(label=["branch=main", "kind=50% 'x'"]) == [both]
    assert listed(label="kind=%") == listed(older_than="1h") == listed(since=0) == []
    assert store.views.report(both).labels == {"branch": "main", "kind": "50% 'x'"}


def test_a_case_fails_since_the_first_job_of_its_branch_whatever_came_between(store, finish):
    finish(fault="crash", **MAIN)
    good = finish(commit="a", **MAIN)
    first = finish(fault="refused", step="import", commit="b", **MAIN)
    finish(branch="fix")
    finish(fault="unsupported", **MAIN)
    finish(by="other", **MAIN)
    finish(fault="wrong_output", **MAIN)
    for name in ("p", "p/main"):
        (history,) = store.case_histories.find(CaseFilter(name=name), "someone")
        outcomes = ["crash", "passed", "error", "passed", "unplaceable", "mismatch"]
        assert [run.outcome for run in history.runs] == outcomes
        assert (history.last_good.job, history.failing_since.job) == (good, first)
        assert f"since job {first} (branch=main commit=b)" in history.finding
    assert len(store.case_histories.find(CaseFilter(name="p"), "third")) == 2
    (fixed,) = store.case_histories.find(CaseFilter(name="p", label="branch=fix"), "someone")
    assert (len(fixed.runs), fixed.failing_since) == (1, None)
    assert store.case_histories.find(CaseFilter(name="p/other"), "someone") == []


def test_a_case_that_passes_and_fails_with_nothing_changed_is_counted_as_flaky(
    store, submit, finish
):

    def fails(order):
        if order.request.step == "verify":
            return order.request.answer_type(failure=Failure.of(Fault.WRONG_OUTPUT, "Wrong."))
        return None

    for answer in (lambda order: None, fails):
        finish.stage.finish(submit(job_of(adds(1.0), target=VMVX, program={"name": "p"})), answer)
    (history,) = store.case_histories.find(CaseFilter(name="p"), "someone")
    assert (history.flaky, "flaky in 1 of 2 runs" in history.finding) == (1, True)
