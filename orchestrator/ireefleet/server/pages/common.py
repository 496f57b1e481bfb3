"""What the pages' routes share."""

import shlex
from collections.abc import Sequence
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from ireefleet.server.browsers import require_proof
from ireefleet_jobs.base.errors import RequestError

T = TypeVar("T")
PAGE_SIZE = 100
Page = Annotated[int, Query(ge=1, le=1_000_000)]
PROVEN = [Depends(require_proof)]
"""For every route that changes something."""


def paged(items: Sequence[T], page: int, size: int = PAGE_SIZE) -> Sequence[T]:
    return items[(page - 1) * size : page * size]


def filled_in(**fields: str) -> dict[str, str]:
    return {name: value.strip() for name, value in fields.items() if value.strip()}


def words_in(text: str) -> list[str]:
    """Of a field that takes several labels. One with a space goes in quotes, as in a shell."""
    try:
        return shlex.split(text)
    except ValueError:
        raise RequestError("The labels have a quote that is not closed. Close it.") from None
