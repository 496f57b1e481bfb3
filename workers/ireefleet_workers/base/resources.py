"""How much of this machine is ours to use."""

import gc
import os
import platform
import re
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ireefleet_workers.base import cgroups

LOCKS_VARIABLE = "IREEFLEET_LOCKS"


@cache
def cpu_name() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.machine()


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    return min(cores, max(1, round(cgroups.cpu_limit() or cores)))


def usable_memory() -> int:
    memory: int = psutil.virtual_memory().total
    return min(memory, cgroups.memory_limit() or memory)


def locks_folder() -> str:
    """Where all the fleets of this machine lock its devices. Containers must share it."""
    return os.environ.get(LOCKS_VARIABLE) or tempfile.gettempdir()


@cache
def default_threads() -> int:
    """One for each physical core, as IREE and the frameworks choose, within a container's quota."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())


def collect_garbage_rarely() -> None:
    """Each full collection walks every object, so by default a long queue slows every task."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
