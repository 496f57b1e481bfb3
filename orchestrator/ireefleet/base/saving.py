"""Writing users' files, so that one which appears is whole, and no archive of theirs is lost."""

import os
import shutil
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
ARCHIVE_COMMENT = b"Written by ireefleet."
"""Marks the zips and the bundles that we may replace."""


def write(path: Path, content: bytes) -> None:
    if path == STANDARD_OUTPUT:
        with writing(path):
            sys.stdout.buffer.write(content)
        return
    with replacing(path) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """Add all of the content to a file's end, or none of it."""
    with writing(path):
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(content)
        except OSError:
            os.truncate(path, size)
            raise


def is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which nothing can take the place of."""
    if path == STANDARD_OUTPUT or str(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return path.exists() and not path.is_file() and not path.is_dir()


def has_content(path: Path) -> bool:
    """Whether writing it would lose anything."""
    with writing(path):
        return not is_stream(path) and path.is_file() and path.stat().st_size > 0


def not_ours(path: Path, what: str) -> RequestError:
    return RequestError(
        f"{path} would be overwritten, and is no {what} of ireefleet's. "
        "Choose another name, or remove it."
    )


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
    """A file that takes the path's place only if the block completes.

    A link is followed, and the earlier file's mode is kept. A stream is written as it is.
    """
    with writing(path):
        if path != STANDARD_OUTPUT and is_stream(path):
            with path.open("ab") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{uuid.uuid4().hex}.part")
        try:
            with partial.open("wb") as file:
                is_replacement = target.is_file()
                if is_replacement:
                    shutil.copymode(target, partial)
                yield file
                if is_replacement:  # A disk may admit only now that it is full.
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(target)
        finally:
            with suppress(OSError):
                partial.unlink()


def require_own_archive(path: Path) -> None:
    """Refuse a path that holds anything but a zip or a bundle that we wrote."""
    if not has_content(path):
        return
    with writing(path), suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if archive.comment == ARCHIVE_COMMENT:
            return
    raise not_ours(path, "archive")


@contextmanager
def replacing_archive(path: Path) -> Iterator[IO[bytes]]:
    require_own_archive(path)
    with replacing(path) as file:
        yield file


def save_archive(zipped: Iterable[bytes], path: Path) -> None:
    """Save a zip as it is if the path ends in `.zip`, and else unpack it into that folder."""
    if path.suffix.lower() == ".zip":
        with replacing_archive(path) as file:
            file.writelines(zipped)
        return
    with writing(path), tempfile.TemporaryFile() as temporary:
        if path.exists() and any(path.iterdir()):
            raise RequestError(f"{path} is not empty. Choose another folder.")
        temporary.writelines(zipped)
        path.mkdir(parents=True, exist_ok=True)
        # Moving takes no room, so a full disk leaves no half of a reproducer.
        with tempfile.TemporaryDirectory(dir=path, prefix=".") as unpacked:
            with zipfile.ZipFile(temporary) as archive:
                for member in archive.namelist():
                    mode = 0o755 if member.endswith(".sh") else 0o644
                    Path(archive.extract(member, unpacked)).chmod(mode)
            for entry in list(Path(unpacked).iterdir()):
                entry.rename(path / entry.name)
