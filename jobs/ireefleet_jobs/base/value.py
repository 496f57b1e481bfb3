"""The base of the values that cross process boundaries and rest in the store."""

import hashlib
from typing import IO, Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

Digest = str
"""The name of an artifact: `sha256:` and 64 hex digits."""

DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
CheckedDigest = Annotated[Digest, Field(pattern=DIGEST_PATTERN)]


class Value(BaseModel):
    """Immutable and JSON-serialisable. Readers ignore keys that they do not know."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def stable_json(self, include: set[str] | None = None, exclude: set[str] | None = None) -> str:
        """Give JSON for a digest that is stored. A field that is added later leaves it the same."""
        return self.model_dump_json(include=include, exclude=exclude, exclude_defaults=True)


def digest_of(data: bytes | memoryview) -> Digest:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def digest_of_file(file: IO[bytes]) -> Digest:
    hasher = hashlib.sha256()
    while chunk := file.read(1 << 20):
        hasher.update(chunk)
    return f"sha256:{hasher.hexdigest()}"
