"""Free space: artifacts first, then logs, and then whole jobs, each by its own rule."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from ireefleet.store import Store, disk_reserve
from ireefleet.store.artifacts import HOLD_SECONDS, blob_name
from ireefleet.store.blob_stores import BlobInfo
from ireefleet.store.kept_jobs import KeptJobs, kept_jobs
from ireefleet.store.old_jobs import remove_old_jobs
from ireefleet.store.pruning import prune_logs
from ireefleet.store.schema import (
    artifact_holds,
    artifacts,
    job_artifacts,
    job_tasks,
    jobs,
    lease,
    task_artifacts,
)
from ireefleet.store.toolchains import read_toolchains
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.results.administration import Collected, Retention

_BATCH = 50
"""Small, so that a batch's writes fit in the room that is set aside for a full disk."""
_GRACE = HOLD_SECONDS
"""For an upload whose job is yet to come, and for a file whose row is."""

_USES = sa.union_all(
    sa.select(job_artifacts.c.digest, job_artifacts.c.job_id),
    sa.select(task_artifacts.c.digest, job_tasks.c.job_id).join_from(
        task_artifacts, job_tasks, job_tasks.c.task_id == task_artifacts.c.task_id
    ),
).subquery()


def collect(store: Store, retention: Retention) -> tuple[Collected, list[Digest]]:
    """The tally, and what was removed."""
    if store.database.is_sqlite:
        disk_reserve.adjust(Path(str(store.database.name)))
    kept = kept_jobs(store.database)
    sizes, total = _choose(store, retention, kept)
    strays, removed = list(_strays(store)), []
    if not retention.dry_run:
        for stray in strays:
            store.artifacts.blob_store.delete(stray.name)
        largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)  # Those free the disk.
        for start in range(0, len(sizes), _BATCH):
            removed += _remove(store, largest_first[start : start + _BATCH], kept)
        with store.database.writing() as connection:
            connection.execute(
                sa.delete(artifact_holds).where(artifact_holds.c.until < time.time())
            )
    counted = list(sizes) if retention.dry_run else removed
    freed = sum(sizes[digest] for digest in counted)
    with store.database.reading() as connection:
        kept_count = connection.scalar(sa.select(sa.func.count()).select_from(kept.subquery()))
    tally = Collected(
        artifacts=len(counted) + len(strays),
        freed=freed + sum(stray.size for stray in strays),
        remaining=total - freed,
        dry_run=retention.dry_run,
        tasks=prune_logs(store.database, retention, kept),
        jobs=remove_old_jobs(store.database, retention, kept),
        kept_jobs=kept_count or 0,
    )
    return tally, removed


def _in_use(kept: KeptJobs) -> sa.Select[Any]:
    return sa.select(_USES.c.digest).where(_USES.c.job_id.in_(kept))


def _remove(store: Store, batch: list[Digest], kept: KeptJobs) -> list[Digest]:
    """Gives those that were still unused."""
    blob_store = store.artifacts.blob_store
    with store.database.reading() as connection:
        is_large = artifacts.c.digest.in_(batch) & artifacts.c.data.is_(None)
        large = connection.scalars(sa.select(artifacts.c.digest).where(is_large)).all()
    before = {digest: _entry_of(store, digest) for digest in large}
    with store.database.writing_in_the_background() as connection:
        # With the scheduler and submissions shut out, look again at what is in use.
        connection.execute(sa.select(lease.c.id).with_for_update())
        store.database.lock_artifacts(connection)
        spared = set(connection.scalars(_in_use(kept).where(_USES.c.digest.in_(batch))))
        spared |= set(connection.scalars(_held().where(artifact_holds.c.digest.in_(batch))))
        spared |= _toolchain_files(connection)
        doomed = [digest for digest in batch if digest not in spared]
        store.artifacts.forget(connection, doomed)
    # A bucket is slow, so files go after the commit. One that has changed was sent again since.
    for digest in before.keys() - spared:
        if _entry_of(store, digest) == before[digest]:
            blob_store.delete(blob_name(digest))
    return doomed


def _entry_of(store: Store, digest: Digest) -> BlobInfo | None:
    with suppress(FileNotFoundError):
        return store.artifacts.blob_store.entry(blob_name(digest))
    return None


def _held() -> sa.Select[Any]:
    return sa.select(artifact_holds.c.digest).where(artifact_holds.c.until > time.time())


def _choose(store: Store, retention: Retention, kept: KeptJobs) -> tuple[dict[Digest, int], int]:
    """The sizes of the artifacts to remove, least recently used first, and the size of all."""
    last_use = (
        sa.select(_USES.c.digest, sa.func.max(jobs.c.submitted_at).label("at"))
        .join(jobs, jobs.c.id == _USES.c.job_id)
        .group_by(_USES.c.digest)
        .subquery()
    )
    used_at = sa.func.coalesce(last_use.c.at, artifacts.c.created_at + _GRACE)
    query = sa.select(artifacts.c.digest, artifacts.c.size, used_at).outerjoin(
        last_use, last_use.c.digest == artifacts.c.digest
    )
    now, chosen = time.time(), {}
    with store.database.reading() as connection:
        left = total = int(connection.scalar(sa.select(sa.func.sum(artifacts.c.size))) or 0)
        in_use = {
            *connection.scalars(_in_use(kept)),
            *connection.scalars(_held()),
            *_toolchain_files(connection),
        }
        for digest, size, at in connection.execute(query.where(used_at <= now).order_by(used_at)):
            is_old = retention.older_than is not None and now - at >= retention.older_than
            is_over = retention.max_size is not None and left > retention.max_size
            if (is_old or is_over) and digest not in in_use:
                chosen[digest] = size
                left -= size
    return chosen, total


def _toolchain_files(connection: sa.Connection) -> set[Digest]:
    return {digest for each in read_toolchains(connection) for digest in each.digests}


def _strays(store: Store) -> Iterator[BlobInfo]:
    """Files of ours that no row names, as a crash between the two leaves them."""
    with store.database.reading() as connection:
        large = connection.scalars(sa.select(artifacts.c.digest).where(artifacts.c.data.is_(None)))
        named = set(map(blob_name, large))
    for entry in store.artifacts.blob_store.entries():
        is_ours = re.fullmatch(r"[0-9a-f]{2}/[0-9a-f]{64}|tmp\w+\.part", entry.name)
        if is_ours and entry.name not in named and time.time() - entry.modified_at > _GRACE:
            yield entry
