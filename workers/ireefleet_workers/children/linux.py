"""Calls of Linux's that conda's Python lacks, since it is built for far older systems."""

import ctypes
import os

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLOSE_ON_EXEC, _PIDFD_OPEN = 1, 434


def memfd_create(name: str) -> int:
    return _checked(_LIBC.memfd_create(name.encode(), _CLOSE_ON_EXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_LIBC.syscall(_PIDFD_OPEN, pid, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
