"""Tell a report that we wrote by how it begins, whichever home or machine it came from."""

import re
from collections.abc import Mapping
from pathlib import Path

from ireefleet.base.saving import STANDARD_OUTPUT, has_content, is_stream, writing
from ireefleet_jobs.base.errors import RequestError

_BEGINNINGS = {
    "json": r'\s*\{\s*("format":\s*\d+,\s*"job"|"before":.*\s*"after":.*\s*"before_job"):',
    "html": r"(?s)\s*<!doctype html>.*? · ireefleet</title>",
    "junit": r'<\?xml .*\n<testsuites name=".*" tests="\d+" failures="\d+" errors="\d+" skipped=',
    "markdown": r"## (What changed|.*: (what changed|queued|running|succeeded|failed|cancelled))\n",
    "csv": r"program,case,target,variant,outcome,step,",
    "trace": r'\{"traceEvents": \[\{"ph": "M", "name": "process_name", "pid": 1, ',
}


def begins_as_report(path: Path, format: str) -> bool:
    """Whether a file begins as our reports of this format do."""
    if format not in _BEGINNINGS or not has_content(path):
        return False
    with writing(path), path.open("rb") as file:
        return bool(re.match(_BEGINNINGS[format], file.read(8192).decode(errors="replace")))


def require_separate(paths: Mapping[str, Path]) -> None:
    """Refuse two reports for one file. `paths` are by the name of their option."""
    options: dict[object, str] = {}
    for option, path in paths.items():
        if is_stream(path) and path != STANDARD_OUTPUT:
            continue
        first = options.setdefault(path if path == STANDARD_OUTPUT else path.resolve(), option)
        if first != option:
            raise RequestError(
                f"--{first} and --{option} both name {path}. Give each its own file."
            )
