"""Immutable bytes by digest: small ones in SQL, large ones in a folder."""

import hashlib
import io
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import sqlalchemy as sa

from ireefleet.store.database import Database, in_batches
from ireefleet.store.schema import artifacts, task_artifacts, tasks
from ireefleet_jobs.errors import NotFoundError, UnavailableError
from ireefleet_jobs.value import Digest, digest_of

INLINE_LIMIT = 256 << 10
CHUNK = 8 << 20


class DamagedError(NotFoundError):
    """An artifact's bytes are gone or do not match its digest."""


@dataclass(frozen=True)
class Staged:
    """An artifact that lacks only its row. A large one's file is already in place."""

    digest: Digest
    size: int
    data: bytes | None

    @staticmethod
    def of(data: bytes) -> "Staged":
        return Staged(digest_of(data), len(data), data)


class Artifacts:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database, self._folder = database, folder

    def stage(self, chunks: Iterable[bytes]) -> Staged:
        """Take in bytes. They are on disk before any row can name them."""
        head, rest = b"", iter(chunks)
        for chunk in rest:
            if len(head := head + chunk) > INLINE_LIMIT:
                break
        else:
            return Staged.of(head)
        try:
            return self._stage_file(head, rest)
        except OSError as error:
            raise UnavailableError(
                f"Cannot write to {self._folder}: {error.strerror}. Make room there."
            ) from error

    def add(self, connection: sa.Connection, staged: Iterable[Staged]) -> None:
        if rows := [{**vars(each), "created_at": time.time()} for each in staged]:
            connection.execute(self._database.insert_new(artifacts), rows)

    def commit(self, staged: Iterable[Staged]) -> None:
        with self._database.writing() as connection:
            self.add(connection, staged)

    def missing(self, digests: Iterable[Digest]) -> set[Digest]:
        absent = set(digests)
        query = sa.select(artifacts.c.digest, artifacts.c.data.is_(None))
        with self._database.reading() as connection:
            for batch in in_batches(list(absent)):
                rows = connection.execute(query.where(artifacts.c.digest.in_(batch)))
                absent -= {d for d, in_folder in rows if not in_folder or self._path(d).is_file()}
        return absent

    def open(self, digest: Digest) -> IO[bytes]:
        """The bytes for random access, unverified."""
        with self._database.reading() as connection:
            row = connection.execute(sa.select(artifacts.c.data).filter_by(digest=digest)).first()
        try:
            if row is not None:
                return self._path(digest).open("rb") if row.data is None else io.BytesIO(row.data)
        except FileNotFoundError:
            pass
        raise self._condemn(digest, "is not in the store")

    def chunks(self, digest: Digest) -> Iterator[bytes]:
        """The bytes in order. The last chunk is held back until the digest has been checked."""
        hasher, held = hashlib.sha256(), b""
        with self.open(digest) as file:
            while chunk := file.read(CHUNK):
                if held:
                    yield held
                hasher.update(held := chunk)
        if f"sha256:{hasher.hexdigest()}" != digest:
            raise self._condemn(digest, "was damaged in the store")
        yield held

    def read(self, digest: Digest) -> bytes:
        return b"".join(self.chunks(digest))

    def _condemn(self, digest: Digest, fault: str) -> DamagedError:
        """Forget an artifact and the cached work that made it, so that it is made again."""
        makers = sa.select(task_artifacts.c.task_id).filter_by(digest=digest)
        with self._database.writing() as connection:
            connection.execute(sa.delete(artifacts).filter_by(digest=digest))
            connection.execute(
                sa.update(tasks).where(tasks.c.id.in_(makers)).values(shared_key=None)
            )
        return DamagedError(f"Artifact {digest} {fault}. Run its job again to rebuild it.")

    def _path(self, digest: Digest) -> Path:
        name = digest.removeprefix("sha256:")
        return self._folder / name[:2] / name

    def _stage_file(self, head: bytes, rest: Iterator[bytes]) -> Staged:
        self._folder.mkdir(exist_ok=True)
        fd, name = tempfile.mkstemp(dir=self._folder, suffix=".part")
        try:
            with os.fdopen(fd, "wb") as file:
                hasher = hashlib.sha256(head)
                size = file.write(head)
                for chunk in rest:
                    hasher.update(chunk)
                    size += file.write(chunk)
                file.flush()
                os.fsync(fd)
            path = self._path(digest := f"sha256:{hasher.hexdigest()}")
            path.parent.mkdir(exist_ok=True)
            Path(name).replace(path)
            _sync_folders([path.parent, self._folder])
            return Staged(digest, size, None)
        finally:
            Path(name).unlink(missing_ok=True)


def _sync_folders(folders: Sequence[Path]) -> None:
    for folder in folders:
        fd = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
