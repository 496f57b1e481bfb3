"""The files that came with a submission. A path is only a label: nothing is read by it."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from ireefleet_jobs.base.text import is_one_line
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.resolve.job import (
    Files,
)
from ireefleet_jobs.tensors.sources import Opener


@dataclass(frozen=True)
class Uploads:
    digests: Mapping[str, Digest]
    open: Opener

    def lay(self, path: str, files: Files, beside: str | None) -> str:
        """Add a file or folder under a name that does not depend on where the project lies."""
        near = beside is not None and path.startswith(f"{beside}/")
        name = path.removeprefix(f"{beside}/") if near else f"files/{posixpath.basename(path)}"
        known = self.digests
        members = [path] if path in known else [p for p in known if p.startswith(f"{path}/")]
        for member in members or [path]:
            laid, digest = name + member.removeprefix(path), self.digest(member)
            if {"", ".", ".."} & set(laid.split("/")) or not is_one_line(laid):
                raise ValueError(f"{member!r} is not a usable file name. Rename the file.")
            if files.setdefault(laid, digest) != digest:
                raise ValueError(f"two files would both be called {laid}. Rename one.")
        return name

    def digest(self, path: str) -> Digest:
        if path not in self.digests:
            raise ValueError(f"{path} holds no file that came with the job. Check the path.")
        return self.digests[path]

    def find(self, path: str) -> tuple[Digest, IO[bytes]]:
        return self.digest(path), self.open(self.digest(path))
