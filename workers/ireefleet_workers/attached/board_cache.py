"""What a board's cache holds, and what must leave it. The board's own listing is the truth."""

import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ireefleet_jobs.base.value import digest_of

_NAME = re.compile(r"[0-9a-f]{32}-\d{1,15}")


@dataclass(frozen=True)
class CacheEntry:
    """A folder of files that are sent once: a module, some weights, or a tool."""

    identity: str
    """Equal only for equal contents."""
    files: Mapping[str, Path]

    @cached_property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files.values())

    @cached_property
    def name(self) -> str:
        """It holds the size, so that one listing tells how full the cache is."""
        return f"{digest_of(repr((self.identity, *self.files)).encode())[-32:]}-{self.size}"

    @property
    def folder(self) -> str:
        """As seen from the folder of a run."""
        return f"../../cache/{self.name}"


class CacheIndex:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._present: dict[str, None] = {}
        """The one that was used last comes first."""
        self._pins, self._lock = Counter[str](), threading.Lock()

    def take_listing(self, names: Iterable[str]) -> None:
        self._present = dict.fromkeys(filter(_NAME.fullmatch, names))

    def add(self, entries: Iterable[CacheEntry]) -> None:
        self._present = dict.fromkeys(each.name for each in entries) | self._present

    def forget(self) -> None:
        self._present = {}

    def absent(self, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
        return list({e.name: e for e in entries if e.name not in self._present}.values())

    @contextmanager
    def pinning(self, entries: Sequence[CacheEntry]) -> Iterator[None]:
        names = Counter(each.name for each in entries)
        with self._lock:
            self._pins += names
        try:
            yield
        finally:
            with self._lock:
                self._pins -= names

    def make_room(self) -> list[str]:
        """Gives the names to remove, so that the rest fit beside all that runs are using."""
        with self._lock:
            pinned = set(self._pins)
        used, evicted = sum(map(_size_in, pinned)), []
        for name in (name for name in self._present if name not in pinned):
            if (used := used + _size_in(name)) > self._capacity:
                evicted.append(name)
        self._present = {name: None for name in self._present if name not in evicted}
        return evicted


def _size_in(name: str) -> int:
    return int(name.rpartition("-")[2])
