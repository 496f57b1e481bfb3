"""A program's `samples` as cases: one for each file of a folder, or each line of a text file."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ireefleet_jobs.base.errors import SpecError
from ireefleet_jobs.base.text import as_name, is_unicode
from ireefleet_jobs.resolve.resolver import MAX_RESULTS
from ireefleet_jobs.spec.job_spec import Case
from ireefleet_jobs.spec.jobfile import read_text
from ireefleet_jobs.spec.samples import SampleKind, kind_of_sample

_OF_FILE_MANAGERS = ("thumbs.db", "desktop.ini", "__macosx")


def cases_of_samples(path: Path) -> list[Case]:
    if not path.exists():
        raise ValueError(f"{path} does not exist. Name a folder of samples, or a .txt file.")
    if path.is_dir():
        found = (_of_file(each, path) for each in _files_below(path))
    elif kind_of_sample(path.name) is SampleKind.TEXT:
        lines = enumerate(read_text(path).split("\n"), start=1)
        found = (_of_line(number, line) for number, line in lines if line.strip())
    elif kind_of_sample(path.name):
        return [Case(sample=str(path))]
    else:
        raise ValueError(
            f"{path.name} is no sample by its suffix. Give a folder, or a .txt file with one text "
            "on each line and nothing else."
        )
    cases = list(islice(found, MAX_RESULTS + 1))
    if not cases:
        wanted = ".npz files, texts, pictures or sounds" if path.is_dir() else "a text on each line"
        raise ValueError(f"{path} holds no sample. Put {wanted} there.")
    if len(cases) > MAX_RESULTS:
        raise ValueError(
            f"{path} holds over {MAX_RESULTS:,} samples, which is the limit. Split it."
        )
    return cases


def _files_below(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ValueError(f"{error.filename} cannot be read: {error.strerror}. Check its rights.")

    seen = set()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen  # A link may lead back.
        seen.add(real)
        folders[:] = sorted(filter(_is_the_users, folders)) if is_new else []
        if is_new:
            yield from (Path(folder, name) for name in sorted(filter(_is_the_users, files)))


def _is_the_users(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _OF_FILE_MANAGERS


def _of_file(path: Path, root: Path) -> Case:
    name = as_name(str(path.relative_to(root)))
    if is_unicode(str(path)):
        return Case(name=name, sample=str(path))
    return Case(name=name, sample=name, problem=f"The name of {name} is not UTF-8. Rename it.")


def _of_line(number: int, line: str) -> Case:
    try:
        return Case(name=f"line {number}", text=line.strip())
    except SpecError as error:
        raise ValueError(f"line {number}: {error.problem}") from None
