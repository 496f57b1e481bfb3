"""Calls of Linux's that Python lacks, or that conda's does, which is built for old systems."""

import ctypes
import os
import select
import time
from contextlib import suppress
from pathlib import Path

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC, _PIDFD_OPEN, _PR_SET_NAME = 1, 434, 15


def memfd_create(name: str) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(_PIDFD_OPEN, pid, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def dies_within(pid: int, seconds: float) -> bool:
    """It leaves the process to be reaped."""
    try:
        handle = pidfd_open(pid)
    except OSError:  # It is gone already, or the kernel is too old to tell.
        return _polled_until_dead(pid, seconds)
    try:
        (poll := select.poll()).register(handle, select.POLLIN)
        return bool(poll.poll(1000 * seconds))
    finally:
        os.close(handle)


def name_this_process(name: str) -> None:
    """For `ps` and `top`, which show 15 characters. A forked process has its parent's command."""
    _LIBC.prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)


def _polled_until_dead(pid: int, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with suppress(OSError):
        while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z":
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.005)
    return True
