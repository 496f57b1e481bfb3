"""The limits that a container, systemd or Slurm has put on this process, under cgroup v1 or v2.

A limit may lie on any group from the process's own up to the root, and the least one holds.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_SELF = Path("/proc/self")


def cpu_limit(process: Path = _SELF) -> float | None:
    """In cores."""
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
    """Empty where a file is not there, or says "max"."""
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
