"""Delta debugging: find few items of a list that still fail, trying candidates side by side."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.side_by_side import side_by_side

T = TypeVar("T")
Evidence = TypeVar("Evidence")
_AT_ONCE = 4


def shrink(
    items: Sequence[T],
    fails: Callable[[Sequence[T]], Flow[Evidence | None]],
    on_smaller: Callable[[Sequence[T], Evidence], Flow[None]],
) -> Flow[Sequence[T]]:
    """`items` are known to fail. Gives some of them that do, of which no single one can go."""
    passed: set[tuple[T, ...]] = set()
    parts = 2
    while len(items) > 1:
        untried = [each for each in _candidates(items, parts) if tuple(each) not in passed]
        if found := (yield from _first_failing(untried, fails, passed)):
            smaller, evidence = found
            yield from on_smaller(smaller, evidence)
            is_one_part = len(smaller) <= -(-len(items) // parts)
            items, parts = smaller, 2 if is_one_part else max(2, parts - 1)
        elif parts >= len(items):
            break
        else:
            parts = min(len(items), 2 * parts)
    return items


def _candidates(items: Sequence[T], parts: int) -> Iterator[Sequence[T]]:
    """Each part alone, and then all but each part."""
    ends = [len(items) * index // parts for index in range(parts + 1)]
    yield from (items[ends[index] : ends[index + 1]] for index in range(parts))
    if parts > 2:
        yield from ([*items[: ends[i]], *items[ends[i + 1] :]] for i in range(parts))


def _first_failing(
    candidates: Sequence[Sequence[T]],
    fails: Callable[[Sequence[T]], Flow[Evidence | None]],
    passed: set[tuple[T, ...]],
) -> Flow[tuple[Sequence[T], Evidence] | None]:
    for start in range(0, len(candidates), _AT_ONCE):
        batch = candidates[start : start + _AT_ONCE]
        answers = yield from side_by_side([fails(each) for each in batch])
        tried = list(zip(batch, answers, strict=True))
        passed.update(tuple(each) for each, evidence in tried if evidence is None)
        for each, evidence in tried:
            if evidence is not None:
                return each, evidence
    return None
