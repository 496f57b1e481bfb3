"""Commands replace only files that we wrote. The home notes each, with its digest."""

import os
from contextlib import suppress
from pathlib import Path

from ireefleet.base import saving
from ireefleet.base.settings import Settings
from ireefleet.reports.saved_reports import begins_as_report
from ireefleet_jobs.base.value import Digest, digest_of, digest_of_file

ARTIFACT = "artifact"
"""The kind of a file that is no report. Each other kind is the name of a format."""
_MARKDOWN_SUFFIXES = ("", ".md", ".markdown")


def save(path: Path, kind: str, content: bytes) -> None:
    """Write a report in place of an earlier one. Markdown goes after another's text."""
    if _is_shared_summary(path, kind):
        saving.append(path, b"\n\n" + content)
        return
    require_replaceable(path, kind)
    saving.write(path, content)
    note_written(path, kind, digest_of(content))


def require_replaceable(path: Path, kind: str) -> None:
    if not saving.has_content(path) or _is_shared_summary(path, kind):
        return
    if not begins_as_report(path, kind) and not is_as_written(path, kind):
        raise saving.not_ours(path, f"{kind} file")


def is_as_written(path: Path, kind: str) -> bool:
    """Whether a command of this home wrote the file, and nobody has changed it since."""
    noted = _noted_digest(path, kind)
    return noted is not None and noted == digest_at(path)


def digest_at(path: Path) -> Digest:
    with saving.writing(path), path.open("rb") as file:
        return digest_of_file(file)


def note_written(path: Path, kind: str, digest: Digest) -> None:
    if saving.is_stream(path):
        return
    note = _note_of(path, kind)
    with suppress(OSError):  # A server's client needs no home. It then replaces less.
        note.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.parent.mkdir(exist_ok=True)
        note.write_text(digest, encoding="ascii")


def _is_shared_summary(path: Path, kind: str) -> bool:
    """Whether it is Markdown that others write to as well, as a step's summary on GitHub is."""
    if kind != "markdown" or not saving.has_content(path):
        return False
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and Path(summary).resolve() == path.resolve():
        return True
    if _noted_digest(path, kind) is not None:
        return not is_as_written(path, kind)
    return path.suffix.lower() in _MARKDOWN_SUFFIXES and not begins_as_report(path, kind)


def _noted_digest(path: Path, kind: str) -> Digest | None:
    with suppress(OSError):
        return _note_of(path, kind).read_text(encoding="ascii")
    return None


def _note_of(path: Path, kind: str) -> Path:
    name = digest_of(os.fsencode(f"{kind} {os.path.realpath(path)}")).removeprefix("sha256:")
    return Settings.resolve().home / "written" / name
