"""What `gc` spares and prunes, and what the metrics then say."""

import pytest
import sqlalchemy as sa
from stage import COMPILED, IMPORTED, VMVX, Stage
from support import adds, job_of, only

from ireefleet import NotFoundError, Role, User
from ireefleet.service.service import FleetService
from ireefleet.store import garbage, schema
from ireefleet.store.artifacts import INLINE_LIMIT
from ireefleet.store.statistics import measure
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.results.administration import Retention


def compile_only(constant):
    return job_of(adds(constant), target=VMVX | {"run": False})


def count(store, table):
    with store.database.reading() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_gc_spares_a_file_that_a_user_was_told_is_here_until_their_job_comes(
    store, settings, submit
):
    store.jobs.cancel(submit(compile_only(1.0)))
    source = digest_of(adds(1.0).encode())
    service = FleetService(store, settings, User(name="ci", role=Role.ADMIN), is_embedded=False)
    assert service.missing([source]) == []
    assert service.collect_garbage(Retention(max_size=0)).artifacts == 0
    store.jobs.cancel(submit(compile_only(1.0), "ci"))
    assert service.collect_garbage(Retention(max_size=0)).artifacts == 1


def test_gc_deletes_files_outside_its_transaction(store, submit, monkeypatch):
    store.jobs.cancel(submit(job_of(adds(1.0) + " " * INLINE_LIMIT)))
    in_use = []
    delete, pool = store.artifacts.blob_store.delete, store.database.engine.pool
    monkeypatch.setattr(
        store.artifacts.blob_store,
        "delete",
        lambda name: (in_use.append(pool.checkedout()), delete(name)),
    )
    garbage.collect(store, Retention(max_size=0))
    assert (in_use, list(store.artifacts.blob_store.entries())) == ([0], [])


def test_old_logs_are_pruned_but_results_metrics_and_shared_work_stay(store, submit):
    stage, old = Stage(store), []
    for constant in (1.0, 2.0, 3.0):
        old.append(submit(compile_only(constant)))
        (importing,) = stage.step()
        stage.answer(*stage.answer(importing, IMPORTED.replace(digest=f"{constant}")), COMPILED)
    submit(job_of(adds(2.0), target=VMVX))
    stage.step()
    before = measure(store.database)
    assert sorted((row[0], row[1], row[-1]) for row in before.attempts) == [
        ("compile", "done", 3),
        ("import", "done", 3),
    ]
    assert dict(before.cache_hits) == {"import": 1, "compile": 1}

    assert garbage.collect(store, Retention(older_than=0))[0].tasks == 0
    assert garbage.collect(store, Retention(logs_older_than="1h"))[0].tasks == 0
    assert garbage.collect(store, Retention(logs_older_than=0, dry_run=True))[0].tasks == 4
    assert count(store, schema.tasks) == 7
    assert garbage.collect(store, Retention(logs_older_than=0))[0].tasks == 4
    assert (count(store, schema.tasks), count(store, schema.attempts)) == (3, 3)
    assert [len(store.records.attempts_of_job(job)) for job in old] == [0, 2, 0]
    assert measure(store.database) == before
    with pytest.raises(NotFoundError, match="`gc` has removed"):
        store.records.work_behind(only(store.views.report(old[0])).id)
