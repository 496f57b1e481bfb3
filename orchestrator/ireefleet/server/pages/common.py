"""What the pages' routes share."""

from collections.abc import Sequence
from typing import Annotated, TypeVar

from fastapi import Depends, Query

from ireefleet.server.browsers import require_proof

T = TypeVar("T")
PAGE_SIZE = 100
Page = Annotated[int, Query(ge=1, le=1_000_000)]
PROVEN = [Depends(require_proof)]
"""For every route that changes something."""


def paged(items: Sequence[T], page: int) -> Sequence[T]:
    return items[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]
