from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sqlalchemy as sa
from support import adds, job_of

from ireefleet import ConflictError, NotFoundError, RequestError, UnavailableError
from ireefleet.store import Store, garbage, schema
from ireefleet.store.artifacts import INLINE_LIMIT, DamagedError
from ireefleet.store.database import SupersededError
from ireefleet.store.scheduler_transaction import scheduler_transaction
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.protocol.building import InstallRequest
from ireefleet_jobs.protocol.tasks import Answer, FinishedTask, TaskSpec
from ireefleet_jobs.results.administration import Retention, User
from ireefleet_jobs.results.filters import JobFilter

pytestmark = pytest.mark.parametrize(
    "database_url", ["sqlite", "postgresql", "pgbouncer"], indirect=True
)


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
    with pytest.raises(SupersededError), scheduler_transaction(store, old):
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
    report = store.views.report(job_id)
    assert report.state == "cancelled"
    assert [(r.case, r.outcome) for r in report.results] == [("a", "cancelled"), ("b", "cancelled")]


def test_a_job_is_found_by_the_start_of_its_id_or_by_its_name(store, submit):
    first, second = (submit(job_of(adds(1.0), name="50% 'off'")) for _ in range(2))
    assert store.views.find(first[:8]) == first
    assert store.views.find("50% 'off'") == second
    with pytest.raises(NotFoundError):
        store.views.find("%")


def test_a_server_asks_for_the_lease_and_no_embedded_scheduler_gets_it_meanwhile(store):
    store.leases.acquire("embedded")
    assert store.leases.acquire("server", as_server=True) is None
    assert store.leases.state().is_wanted
    store.leases.release("embedded")
    assert store.leases.acquire("embedded") is None
    assert store.leases.acquire("server", as_server=True) == 2


def test_one_key_makes_one_job_for_each_submitter(submit):
    first, again, other = (submit(job_of(adds(1.0)), name, "key") for name in "aab")
    assert first == again != other


def test_another_job_with_a_used_key_is_refused(store, submit):
    first = submit(job_of(adds(1.0)), key="key")
    for other in (job_of(adds(2.0)), job_of(adds(1.0), priority=1)):
        with pytest.raises(ConflictError, match=first):
            submit(other, key="key")
    assert len(store.views.latest(JobFilter())) == 1


def test_a_name_means_the_callers_own_job_first(store, submit):
    own, others = (submit(job_of(adds(1.0), name="nightly"), user) for user in ("me", "other"))
    assert [store.views.find("nightly", user) for user in ("me", "other", "third")] == [
        own,
        others,
        others,
    ]


def test_a_task_cannot_be_finished_twice(store):
    term = store.leases.acquire("a")
    with scheduler_transaction(store, term) as transaction:
        (id,) = transaction.add_tasks(
            {"key": TaskSpec(InstallRequest(software={}), Needs(), None, "")}
        ).values()
        transaction.attempts.finish_task(FinishedTask(id, Answer()), [], cache=False)
    with pytest.raises(SupersededError), scheduler_transaction(store, term) as transaction:
        transaction.attempts.finish_task(
            FinishedTask(id, Answer(warnings=("again",))), [], cache=False
        )


def test_jobs_are_filtered_and_paged(store, submit):
    ids = [submit(job_of(adds(1.0)), name) for name in "abaa"]
    store.jobs.cancel(ids[0])

    def listed(**wanted):
        return [ids.index(job.id) for job in store.views.latest(JobFilter(**wanted))]

    assert listed(submitter="a", limit=2) == [3, 2]
    assert listed(submitter="a", before=ids[2]) == listed(state="cancelled") == [0]


def test_gc_spares_open_jobs_takes_the_oldest_first_and_keeps_results(store, submit):
    still_open, old, new = (submit(job_of(adds(constant))) for constant in (1.0, 2.0, 3.0))
    store.jobs.cancel(old)
    store.jobs.cancel(new)
    sources = [digest_of(adds(constant).encode()) for constant in (1.0, 2.0, 3.0)]
    assert garbage.collect(store, Retention(older_than="1h"))[0].artifacts == 0
    assert garbage.collect(store, Retention(max_size=0, dry_run=True))[0].artifacts == 2
    assert store.artifacts.missing(sources) == set()
    garbage.collect(store, Retention(max_size=2 * len(adds(1.0))))
    assert store.artifacts.missing(sources) == {sources[1]}
    garbage.collect(store, Retention(older_than=0))
    assert store.artifacts.missing(sources) == set(sources[1:])
    assert len(store.views.report(old).results) == 1
    assert store.views.state(still_open) == "queued"
    with pytest.raises(RequestError, match="`gc` removed them"):
        store.jobs.retry(old)


def test_a_token_is_stored_only_as_a_hash(store):
    store.tokens.add(User(name="ci"), "the-secret")
    assert (store.tokens.user_of("the-secret").name, store.tokens.user_of("another")) == (
        "ci",
        None,
    )
    with store.database.reading() as connection:
        assert "the-secret" not in str(connection.execute(sa.select(schema.tokens)).all())


def test_the_artifacts_place_is_remembered_and_one_without_them_is_refused(settings, tmp_path):
    store = Store.open(replace(settings, artifacts=str(tmp_path / "a")))
    store.artifacts.commit([staged := store.artifacts.stage([bytes(INLINE_LIMIT + 1)])])
    with pytest.raises(UnavailableError, match="artifacts are not in"):
        Store.open(replace(settings, artifacts=str(tmp_path / "b")))
    (tmp_path / "a").rename(tmp_path / "c")
    Store.open(replace(settings, artifacts=str(tmp_path / "c")))
    assert len(Store.open(settings).artifacts.read(staged.digest)) == staged.size
