"""How much of this machine is ours, within the limits of a container, systemd or Slurm.

A limit may lie on any cgroup from the process's own up to the root, and the least one holds.
"""

import gc
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

LOCKS_VARIABLE = "IREEFLEET_LOCKS"
_SELF = Path("/proc/self")


@cache
def cpu_name() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, max(1, round(cpu_limit() or cores)))


def usable_memory() -> int:
    memory: int = psutil.virtual_memory().total
    return min(memory, memory_limit() or memory)


def locks_folder() -> str:
    """Give the folder in which all fleets of this machine lock its devices."""
    return os.environ.get(LOCKS_VARIABLE) or tempfile.gettempdir()


@cache
def default_threads() -> int:
    """Count the physical cores within a container's quota, as IREE and the frameworks do."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def collect_garbage_rarely() -> None:
    """Make full collections rare. Each walks every object, so a long queue would slow all tasks."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


def cpu_limit(process: Path = _SELF) -> float | None:
    """Give the limit on a process's CPU time, in cores."""
    limits = []
    for group in _groups("cpu", process):
        numbers = _numbers(group, "cpu.max") or _numbers(
            group, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if numbers and numbers[0] > 0:  # With no limit, v1 says -1.
            limits.append(numbers[0] / numbers[1])
    return min(limits, default=None)


def memory_limit(process: Path = _SELF) -> int | None:
    """Beyond `memory.high` a group is not killed, but all but stopped."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    groups = _groups("memory", process)
    return min(
        (n for group in groups for name in names for n in _numbers(group, name)), default=None
    )


def _numbers(group: Path, *names: str) -> list[int]:
    """Read the numbers in a cgroup's files. There are none if one is missing or says "max"."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (group / name).read_text().split()]
    return []


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """The folders of the process's groups, and of those above them as far as they are mounted."""
    try:
        memberships, mounts = ((process / name).read_text() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", memberships, re.MULTILINE):
        if controllers and controller not in controllers.split(","):
            continue
        kind = rf"cgroup \S+ \S*\b{controller}\b" if controllers else "cgroup2 "
        for root, folder in re.findall(
            rf"^(?:\S+ ){{3}}(\S+) (\S+) .*- {kind}", mounts, re.MULTILINE
        ):
            own = PurePosixPath(path)
            # In a container, the mount's root is the group itself, under whatever name.
            below = own.relative_to(root) if own.is_relative_to(root) else PurePosixPath()
            yield from (Path(folder) / each for each in (below, *below.parents))
