from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from support import adds, job_of

from ireefleet import NotFoundError, UnavailableError
from ireefleet.store import Store, schema
from ireefleet.store.artifacts import INLINE_LIMIT, DamagedError
from ireefleet.store.lease import SupersededError
from ireefleet.store.ledger import ledger


def test_the_migrations_make_exactly_the_schema(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_a_store_from_a_newer_version_is_refused(store, settings):
    with store.database.writing() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UnavailableError, match="newer ireefleet"):
        Store.open(settings)


def test_of_many_contenders_one_gets_the_lease(store):
    with ThreadPoolExecutor(8) as threads:
        terms = list(threads.map(store.leases.acquire, "abcdefgh"))
    assert [term for term in terms if term] == [1]


def test_a_scheduler_whose_term_is_over_can_write_nothing(store):
    old = store.leases.acquire("a")
    store.leases.release("a")
    assert store.leases.acquire("b") == old + 1
    with pytest.raises(SupersededError), ledger(store, old):
        pass


@pytest.mark.parametrize("size", [0, 10, INLINE_LIMIT + 1])
def test_an_artifact_reads_back_whole(store, size):
    data = bytes(index % 251 for index in range(size))
    store.artifacts.commit([staged := store.artifacts.stage([data[:5], data[5:]])])
    assert store.artifacts.read(staged.digest) == data
    assert store.artifacts.missing([staged.digest, "sha256:0"]) == {"sha256:0"}


def test_a_damaged_artifact_is_never_served(store, settings):
    store.artifacts.commit([staged := store.artifacts.stage([bytes(INLINE_LIMIT + 1)])])
    next((settings.home / "artifacts").glob("*/*")).write_bytes(b"rot")
    with pytest.raises(DamagedError):
        next(store.artifacts.chunks(staged.digest))
    assert store.artifacts.missing([staged.digest])


def test_cancelling_needs_no_scheduler_and_leaves_a_result_for_each_case(store, submit):
    job_id = submit(job_of(adds(1.0), {"name": "a"}, {"name": "b"}))
    store.jobs.cancel(job_id)
    store.jobs.cancel(job_id)
    report = store.jobs.report(job_id)
    assert report.state == "cancelled"
    assert [(r.case, r.outcome) for r in report.results] == [("a", "cancelled"), ("b", "cancelled")]


def test_a_job_is_found_by_the_start_of_its_id_or_by_its_name(store, submit):
    first, second = (submit(job_of(adds(1.0), name="50% 'off'")) for _ in range(2))
    assert store.jobs.find(first[:8]) == first
    assert store.jobs.find("50% 'off'") == second
    with pytest.raises(NotFoundError):
        store.jobs.find("%")
