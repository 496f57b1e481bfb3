"""How much of this machine is ours to use."""

import gc
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # A container's quota, which is "max" when it has none.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(1, round(quota / period)))
    return cores


def usable_memory() -> int:
    memory: int = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


@cache
def default_threads() -> int:
    """One for each physical core, as IREE and the frameworks choose, within a container's quota."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def collect_garbage_rarely() -> None:
    """Each full collection walks every object, so by default a long queue slows every task."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
