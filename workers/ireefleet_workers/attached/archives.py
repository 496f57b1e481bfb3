"""Files on their way to and from a board, as tar archives."""

import shutil
import tarfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO

Content = Path | bytes
_BLOCK = tarfile.BLOCKSIZE


def size_of(content: Content) -> int:
    return content.stat().st_size if isinstance(content, Path) else len(content)


class Archive:
    """Its size is known before it is sent, and no file is copied or held to make it."""

    def __init__(self, files: Mapping[str, Content]) -> None:
        self._parts = list(self._parts_of(files))
        self.size = sum(map(size_of, self._parts))

    def send(self, pipe: IO[bytes]) -> None:
        for part in self._parts:
            if isinstance(part, Path):
                with part.open("rb") as file:
                    shutil.copyfileobj(file, pipe, 1 << 20)
            else:
                pipe.write(part)

    @staticmethod
    def _parts_of(files: Mapping[str, Content]) -> Iterator[Content]:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode, member.mtime = size_of(content), 0o755, 1
            yield from (member.tobuf(tarfile.GNU_FORMAT), content, bytes(-member.size % _BLOCK))
        yield bytes(2 * _BLOCK)


def unpack(archive: IO[bytes], wanted: Collection[str], folder: Path) -> None:
    """Only plain files of the names that were asked for: a board may send anything."""
    with tarfile.open(fileobj=archive, mode="r|") as members:
        for member in members:
            if member.name in wanted and member.isreg() and (source := members.extractfile(member)):
                with (folder / member.name).open("wb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
