"""Names for the cases that state none."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from ireefleet_jobs.resolve.job import JobCase
from ireefleet_jobs.spec.job_spec import Case

C = TypeVar("C", Case, JobCase)


def with_unique_names(cases: Collection[C], name_for: Callable[[C], str]) -> Iterator[C]:
    """Name each unnamed case for which `name_for` has a name, apart from all the others."""
    taken: set[str] | None = None
    repeats: dict[str, int] = {}
    for case in cases:
        if case.name or not (base := name_for(case)):
            yield case
            continue
        if taken is None:
            taken = {each.name for each in cases if each.name}
        name = base
        while name in taken:
            repeats[base] = repeats.get(base, 1) + 1
            name = f"{base}-{repeats[base]}"
        taken.add(name)
        yield case.replace(name=name)
