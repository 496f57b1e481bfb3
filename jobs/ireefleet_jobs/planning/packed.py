"""A large job in little memory: its programs and cases as compressed JSON, a page at a time."""

import zlib
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby, islice
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from ireefleet_jobs.resolve.job import Job, JobCase, JobProgram

V = TypeVar("V", JobCase, JobProgram)

_PAGE = 32


class PackedValues(Generic[V]):
    """It stands in for a tuple that is only ever counted and read in order."""

    def __init__(self, kind: type[V]) -> None:
        self._adapter = _list_adapter(kind)
        self._pages: list[bytes | list[V]] = []
        self._length = 0

    def add(self, values: Iterable[V], *, compressed: bool = True) -> None:
        rest = iter(values)
        while page := list(islice(rest, _PAGE)):
            self._length += len(page)
            self._pages.append(
                zlib.compress(self._adapter.dump_json(page), 1) if compressed else page
            )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[V]:
        for page in self._pages:
            if isinstance(page, bytes):
                yield from self._adapter.validate_json(zlib.decompress(page))
            else:
                yield from page


def packed(job: Job) -> Job:
    """For planning only: it can no longer be written as JSON."""
    programs = PackedValues(JobProgram)
    for has_many_cases, alike in groupby(job.programs, lambda each: len(each.cases) > _PAGE):
        if has_many_cases:
            programs.add(map(_with_cases_packed, alike), compressed=False)
        else:
            programs.add(alike)
    return job.replace(programs=programs)


def _with_cases_packed(program: JobProgram) -> JobProgram:
    cases = PackedValues(JobCase)
    cases.add(program.cases)
    return program.replace(cases=cases)


@cache
def _list_adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(list[kind])
