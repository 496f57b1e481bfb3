"""The ways to spell a tensor in a job: `4xf32=1 2 3 4`, `@b.npy`, `2x3xf32=@c.bin` and `7`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import IO

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.tensors.files import TensorFormat, npz_members, read_type
from ireefleet_jobs.tensors.literals import parse_values
from ireefleet_jobs.tensors.sources import BareNumber, IgnoredOutput, LiteralTensor, StoredTensor
from ireefleet_jobs.tensors.types import TensorType

FileFinder = Callable[[str], tuple[Digest, IO[bytes]]]
"""From a path in a job to that file's digest and its open content."""

_FORMATS: dict[str, TensorFormat] = {"npy": "npy", "npz": "npz", "pb": "pb"}
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[-+]?inf|nan|true|false", re.IGNORECASE)


@dataclass(frozen=True)
class FileReference:
    """`[TYPE=]@PATH[:MEMBER]`, where a member is one array of an `.npz`."""

    type: str
    path: str
    member: str

    @staticmethod
    def parse(text: str) -> "FileReference | None":
        match = re.fullmatch(r"\s*(?:([^=@]+?)\s*=\s*)?@(.*?)(?:(?<=\.npz):(.+))?\s*", text)
        return FileReference(match[1] or "", match[2], match[3] or "") if match else None

    @property
    def format(self) -> TensorFormat:
        return _FORMATS.get(self.path.rpartition(".")[2].lower(), "raw")

    def at(self, path: str) -> "FileReference":
        return FileReference(self.type, path, self.member)

    def __str__(self) -> str:
        type = f"{self.type}=" if self.type else ""
        return f"{type}@{self.path}{f':{self.member}' if self.member else ''}"


def read_tensor(
    text: str, find: FileFinder
) -> LiteralTensor | StoredTensor | BareNumber | IgnoredOutput:
    """The source that a spelling stands for, checked as far as it can be without a signature."""
    if reference := FileReference.parse(text):
        return _read_file(reference, find)
    if text.strip() == "(ignored)":
        return IgnoredOutput()
    if _NUMBER.fullmatch(text.strip()):
        return BareNumber(value=text.strip())
    spelled, equals, values = text.partition("=")
    if not equals and not re.fullmatch(r"\s*(\d+x)*[a-z]+\d\w*\s*", text):
        raise ValueError(
            f"'{shorten(text, 40)}' is not a tensor. "
            'Write it like "2x2xf32=1 2 3 4", "@data.npy" or "2x2xf32=@data.bin".'
        )
    type = TensorType.parse(spelled).within_limits()
    parse_values(type, values)
    signless = _is_signless(spelled) and not re.search("[-−]", values)
    return LiteralTensor(type=type, values=values.strip(), signless=signless)


def read_archive(text: str, find: FileFinder) -> dict[str, StoredTensor] | None:
    """Every array of a whole `.npz` by name, or None for any other spelling."""
    reference = FileReference.parse(text)
    if not reference or reference.format != "npz" or reference.member or reference.type:
        return None
    with find(reference.path)[1] as file:
        members = npz_members(file)
    return {name: _read_file(replace(reference, member=name), find) for name in members}


def _is_signless(type: str) -> bool:
    return re.search(r"(?<![a-wyz])i(8|16|32|64)\s*$", type.lower()) is not None


def _read_file(reference: FileReference, find: FileFinder) -> StoredTensor:
    stated = TensorType.parse(reference.type).within_limits() if reference.type else None
    digest, file = find(reference.path)
    with file:
        try:
            if reference.format == "raw":
                type = _check_raw(file, stated, reference)
                return StoredTensor(type=type, digest=digest, signless=_is_signless(reference.type))
            member = _choose_member(file, reference.member) if reference.format == "npz" else ""
            type = read_type(file, reference.format, member)
            if stated not in (None, type):
                raise ValueError(f"it holds {type}, not {stated}. Leave the type out.")
            return StoredTensor(type=type, digest=digest, format=reference.format, member=member)
        except ValueError as error:
            raise ValueError(f"{reference.path}: {error}") from None


def _check_raw(file: IO[bytes], type: TensorType | None, reference: FileReference) -> TensorType:
    if type is None:
        name = reference.path.rpartition("/")[2]
        raise ValueError(f"a raw file does not say what it holds. Write it like 2x3xf32=@{name}.")
    if (size := file.seek(0, os.SEEK_END)) != type.byte_size:
        raise ValueError(
            f"it has {size:,} bytes, but {type} takes {type.byte_size:,}. Correct one of them."
        )
    return type


def _choose_member(file: IO[bytes], member: str) -> str:
    members = npz_members(file)
    if member in members:
        return member
    if member:
        raise ValueError(f"it has no array '{member}'. {suggest(member, members)}")
    if len(members) != 1:
        raise ValueError(f"name one of its arrays, as in @data.npz:NAME. {suggest('', members)}")
    return members[0]
