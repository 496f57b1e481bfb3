"""Writing users' files, so that one which appears is whole."""

import sys
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from ireefleet_jobs.base.errors import RequestError

STANDARD_OUTPUT = Path("-")


def write(path: Path, content: bytes) -> None:
    with writing(path):
        sys.stdout.buffer.write(content) if path == STANDARD_OUTPUT else path.write_bytes(content)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the path's place only if the block completes."""
    partial = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def save_archive(zipped: Iterable[bytes], path: Path) -> None:
    """As it is, if the path ends in `.zip`, and else unpacked into that folder."""
    if path.suffix.lower() == ".zip":
        with replacing(path) as file:
            file.writelines(zipped)
        return
    with writing(path), tempfile.TemporaryFile() as temporary:
        if path.exists() and any(path.iterdir()):
            raise RequestError(f"{path} is not empty. Choose another folder.")
        temporary.writelines(zipped)
        with zipfile.ZipFile(temporary) as archive:
            for member in archive.namelist():
                Path(archive.extract(member, path)).chmod(
                    0o755 if member.endswith(".sh") else 0o644
                )
