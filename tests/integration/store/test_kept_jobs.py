"""`gc` keeps each baseline that a gate would choose, and the jobs that a command waits for."""

from ireefleet.service.service import FleetService
from ireefleet.store import garbage, kept_jobs
from ireefleet_jobs.results.administration import Retention, User
from ireefleet_jobs.results.filters import BaselineFilter, JobFilter

EVERYTHING = Retention(older_than=0, results_older_than=0)


def left_by_gc(store):
    garbage.collect(store, EVERYTHING)
    left = {job.id for job in store.views.latest(JobFilter())}
    assert not any(store.artifacts.missing(store.jobs.definition(job)[1]) for job in left)
    return left


def test_each_suite_on_a_branch_keeps_its_own_baseline(store, finish):
    finish("ops", branch="main")
    ops = finish("ops", branch="main")
    finish("models", branch="main")
    models = finish("models", branch="main")
    assert left_by_gc(store) == {ops, models}
    assert store.lines.baseline(finish("ops"), BaselineFilter(label="branch=main")) == (ops, "")


def test_what_a_gate_has_asked_for_by_other_labels_or_by_name_is_kept(store, settings, finish):
    service = FleetService(store, settings, User(name="someone"), is_embedded=True)
    finish(branch="main", os="linux")
    linux = finish(branch="main", os="linux")
    named = finish("nightly")
    finish("never asked for")
    latest = finish(branch="main", os="android")
    assert service.baseline(latest, BaselineFilter(label=["branch=main", "os=linux"])).id == linux
    assert service.baseline(latest, BaselineFilter(name="nightly")).id == named
    assert left_by_gc(store) == {linux, named, latest}


def test_a_baseline_stays_until_the_job_after_it_has_been_gated(store, finish):
    baseline = finish(branch="main")
    store.holds.renew("run", "someone", None)
    nightly = finish(branch="main")
    assert left_by_gc(store) == {baseline, nightly}
    store.holds.release("run", "someone")
    assert left_by_gc(store) == {nightly}


def test_a_hold_keeps_the_job_that_it_names_and_what_its_user_submits_until_it_runs_out(
    store, finish, monkeypatch
):
    finish()
    named = finish(by="other")
    store.holds.renew("wait", "someone", named)
    later = finish()
    finish(by="other")
    store.holds.renew("wait", "someone", named)
    store.holds.release("wait", "other")
    assert left_by_gc(store) == {named, later}
    monkeypatch.setattr(kept_jobs, "HOLD_LASTS", 0)
    store.holds.renew("wait", "someone", named)
    assert left_by_gc(store) == set()
