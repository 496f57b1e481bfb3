"""The base of the values that cross process boundaries and rest in the store."""

import hashlib
from operator import not_
from typing import IO, Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Digest = str
"""The name of an artifact: `sha256:` and 64 hex digits."""

DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
CheckedDigest = Annotated[Digest, Field(pattern=DIGEST_PATTERN)]

OMITTED_IF_EMPTY = Field(exclude_if=not_)
"""For a field that is added to a value whose digest is stored, so that old digests still hold."""


class Value(BaseModel):
    """Immutable and JSON-serialisable. Readers ignore keys that they do not know."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def digest_of(data: bytes | memoryview) -> Digest:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(file: IO[bytes]) -> Digest:
    hasher = hashlib.sha256()
    while chunk := file.read(1 << 20):
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"
