import pytest
from aging import age, row_counts
from stage import VMVX
from support import adds, job_of

from ireefleet import NotFoundError, RequestError
from ireefleet.cli.server import RetentionOptions
from ireefleet.store import garbage
from ireefleet_jobs.results.filters import JobFilter

RULE = RetentionOptions(retain_age="2d", retain_results="5d").rule()


def is_whole(store, job):
    files = store.jobs.definition(job)[1]
    return not store.artifacts.missing(files) and bool(store.records.attempts_of_job(job))


def test_files_and_logs_go_first_verdicts_later_and_kept_jobs_never(store, submit, finish):
    old, baseline = finish(branch="main"), finish(branch="main")
    kept = [baseline, finish(branch="release"), finish(by="other", branch="main"), finish()]
    store.jobs.pin(kept[-1], is_pinned=True)
    pull_request = finish(branch="main", pull_request="1")
    last = finish()  # The last task always stays.
    waiting = submit(job_of(adds(-1.0), target=VMVX), via_server=True)
    age(store, 3)

    before = row_counts(store)
    foreseen = garbage.collect(store, RULE.replace(dry_run=True))[0]
    assert row_counts(store) == before
    assert garbage.collect(store, RULE)[0] == foreseen.replace(dry_run=False)
    assert (foreseen.artifacts, foreseen.jobs, foreseen.kept_jobs) == (3, 0, 5)
    assert not is_whole(store, old)
    assert store.views.report(old).results[0].outcome == "passed"

    age(store, 3)
    assert garbage.collect(store, RULE)[0].jobs == 3
    assert {job.id for job in store.views.latest(JobFilter())} == {*kept, waiting}
    assert all(is_whole(store, job) for job in kept)
    assert not store.artifacts.missing(store.jobs.definition(waiting)[1])
    for job in (old, pull_request, last):
        with pytest.raises(NotFoundError):
            store.views.find(job)
    store.jobs.pin(kept[-1], is_pinned=False)
    assert garbage.collect(store, RULE)[0].jobs == 1


def test_under_a_rule_no_table_grows_with_the_nights(store, finish):
    counts = []
    for night in range(16):
        finish(branch="main", commit=str(night))
        age(store, 1)
        garbage.collect(store, RULE)
        counts.append(row_counts(store))
    assert counts[-1]["jobs"] == 4
    assert {name for name, count in counts[-1].items() if count > counts[8][name]} <= {"counters"}


def test_a_job_whose_removal_is_cut_short_is_not_seen_and_goes_the_next_time(
    store, finish, monkeypatch
):
    job = finish()
    result = store.views.report(job).results[0]
    age(store, 6)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(garbage, "_delete", lambda *_: 1 / 0)
        garbage.collect(store, RULE)
    assert store.views.latest(JobFilter()) == []
    with pytest.raises(NotFoundError):
        store.records.result(result.id)
    assert garbage.collect(store, RULE.replace(results_older_than=None))[0].jobs == 1
    assert row_counts(store)["results"] == 0


def test_retention_is_off_by_default_and_refuses_an_age_with_no_unit():
    assert RetentionOptions().rule() is None
    assert RetentionOptions(retain_age="30d").rule().results_older_than == 360 * 86400
    assert RetentionOptions(retain_size="1GiB").rule().results_older_than is None
    with pytest.raises(RequestError, match='like "30d"'):
        RetentionOptions(retain_age="30").rule()
