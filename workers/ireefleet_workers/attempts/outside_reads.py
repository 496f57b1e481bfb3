"""Notice when a user's code reads anything that is not in its task's key.

Such an answer must not be cached, since an edit of what was read would go unseen.
"""

# This runs thousands of times for a task while the child waits, and pathlib is slower.
# ruff: noqa: PTH112, PTH114, PTH120

import os
import socket
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_workers.children.path_watch import PathUse, uses_of_paths
from ireefleet_workers.children.warm import WarmChild
from ireefleet_workers.runner import wire

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share/zoneinfo", "/usr/share/locale"),
    *("/etc/ld.so.cache", "/etc/localtime", "/etc/os-release", "/etc/nsswitch.conf"),
    *("/etc/passwd", "/run/nscd", "/proc", "/sys", "/dev"),
)
_METADATA = (".dist-info", ".egg-info")


@dataclass(frozen=True)
class KnownPlaces:
    """Says which paths hold nothing that a key lacks."""

    is_known: dict[str, bool]
    """By real path. The nearest folder above a path decides."""
    search_path: frozenset[str]

    @staticmethod
    def of(own: Sequence[str], search_path: Sequence[str]) -> "KnownPlaces":
        """`own` are the child's folder, Python's library, and the framework's packages."""
        searched = frozenset(map(os.path.realpath, search_path))
        is_known = dict.fromkeys(map(os.path.realpath, _SYSTEM), True)
        is_known |= dict.fromkeys(("/dev/shm", *searched), False)
        is_known |= dict.fromkeys(map(os.path.realpath, own), True)
        return KnownPlaces(is_known, searched)

    def has(self, use: PathUse) -> bool:
        if not use.path:
            return False
        if use.path.startswith("/dev/shm/sem."):  # A lock, as a progress bar makes.
            return True
        # What /proc/self leads to depends on who asks.
        path = use.path if use.path.startswith("/proc/") else os.path.realpath(use.path)
        folder = path
        while folder not in self.is_known and folder != "/":
            folder = os.path.dirname(folder)
        if self.is_known.get(folder):
            return True
        if folder in self.search_path:
            # Every import lists that folder, and frameworks look up what is installed in it.
            entry = path[len(folder) + 1 :].partition("/")[0]
            if not entry or entry.endswith(_METADATA):
                return True
        if use.only_looks and os.path.islink(use.path):  # Such as `latest`, which may be moved.
            return any(known.startswith(f"{path}/") for known in self.is_known)
        return use.only_looks and os.path.isdir(path)


class OutsideReads:
    """Watches one child for the rest of its life. It must not have run a user's code yet."""

    def __init__(self, child: WarmChild, software: wire.Header) -> None:
        """`software` is the child's answer to the request of that name."""
        self.first = ""
        """What it first read outside its key, in words."""
        own = [str(child.folder), *software["folders"]]
        self._places = KnownPlaces.of(own, software["search_path"])
        try:
            wire.send(child.channel, {"op": "watch"})
            _, descriptors, *_ = socket.recv_fds(child.channel, 1, 2, socket.MSG_CMSG_CLOEXEC)
            if descriptors:
                arguments = (child.pid, *descriptors)
                threading.Thread(target=self._follow, args=arguments, daemon=True).start()
            else:
                self.note("what this kernel cannot report")
            wire.receive(child.channel)
        except EOFError:
            raise OSError("a child ended before it had any work") from None

    def note(self, what: str) -> None:
        self.first = self.first or what

    def _follow(self, pid: int, listener: int, memory: int) -> None:
        seen = set[PathUse]()
        try:
            for use in uses_of_paths(pid, listener, memory):
                if self.first or use in seen:
                    continue
                seen.add(use)
                if not self._places.has(use):
                    self.note(use.path or "the network or another process")
        finally:
            self.note("what could not be watched")  # If the child lives on, as after a bug here.
            os.close(listener)
            os.close(memory)
