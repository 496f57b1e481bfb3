"""Have the kernel tell a node of each path that a child uses, even from native code.

It is seccomp's user notification: each such call waits until the node has seen it, and then goes
on unchanged. This only observes, and confines nothing.
"""

# This runs thousands of times for a task while the child waits, and pathlib is slower.
# ruff: noqa: PTH110, PTH115, PTH117, PTH118

import ctypes
import fcntl
import os
import re
import select
import struct
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_NEW_PRIVILEGES, _SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 38, 1, 4, 8
_LOAD, _IF_EQUAL, _ANSWER = 0x20, 0x15, 0x06
_NOTIFY, _ALLOW = 0x7FC00000, 0x7FFF0000
_RECEIVE, _RESPOND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTICE = struct.Struct("QIIiIQ6Q")
_WORKING_FOLDER, _UNIX_SOCKET, _LONGEST_PATH = -100, 1, 4096


class _Call(Enum):
    OPEN = auto()
    OPEN_AT = auto()
    LOOK = auto()
    LOOK_AT = auto()
    CONNECT = auto()
    OTHER = auto()
    """It starts a program or an io_uring, whose reading cannot be followed."""


class _Machine(NamedTuple):
    seccomp: int
    calls: dict[int, _Call]


_EVERYWHERE = {425: _Call.OTHER, 437: _Call.OPEN_AT, 439: _Call.LOOK_AT}
_MACHINES = {
    "x86_64": _Machine(
        317,
        _EVERYWHERE
        | {2: _Call.OPEN, 257: _Call.OPEN_AT, 42: _Call.CONNECT}
        | dict.fromkeys((4, 6, 21, 89), _Call.LOOK)  # stat, lstat, access and readlink.
        | dict.fromkeys((262, 269, 267, 332), _Call.LOOK_AT)  # Their twins, and statx.
        | dict.fromkeys((59, 322), _Call.OTHER),  # execve and execveat.
    ),
    "aarch64": _Machine(
        277,
        _EVERYWHERE
        | {56: _Call.OPEN_AT, 203: _Call.CONNECT}
        | dict.fromkeys((79, 48, 78, 291), _Call.LOOK_AT)
        | dict.fromkeys((221, 281), _Call.OTHER),
    ),
}


class PathUse(NamedTuple):
    path: str
    """Absolute. Empty for what has no path or cannot be followed: the network, or a program."""
    only_looks: bool = False
    """It asks whether the path exists, or what it is."""


def submit_to_watch() -> list[int]:
    """Put this process and all that it starts under watch, for good. It must have one thread.

    Gives the two descriptors for `uses_of_paths`, or none where the kernel cannot watch.
    """
    machine = _MACHINES.get(os.uname().machine)
    # Before Linux 5.8, a watcher never learns that its process has gone.
    if machine is None or _kernel_version() < (5, 8):
        return []
    # Each step is an operation, how many steps to skip if it holds and if not, and its operand.
    steps = [(_LOAD, 0, 0, 0)]
    for number in machine.calls:
        steps += [(_IF_EQUAL, 0, 1, number), (_ANSWER, 0, 0, _NOTIFY)]
    steps.append((_ANSWER, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    try:
        memory = os.open("/proc/self/mem", os.O_RDONLY)
    except OSError:
        return []
    _LIBC.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    flags = _KEEP_SPECULATION | _NEW_LISTENER
    listener = _LIBC.syscall(machine.seccomp, _SET_FILTER, flags, program)
    if listener < 0:
        os.close(memory)
        return []
    return [listener, memory]


def uses_of_paths(pid: int, listener: int, memory: int) -> Iterator[PathUse]:
    """Follow a watched process until it has gone. Each call waits until the next is asked for."""
    calls = _MACHINES[os.uname().machine].calls
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        notice = bytearray(_NOTICE.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, notice)
        except (FileNotFoundError, InterruptedError):  # A signal has ended the call.
            continue
        id, thread, _, number, _, _, first, second, *_ = _NOTICE.unpack(notice)
        try:
            use = _read_call(calls[number], f"/proc/{pid}/task/{thread}", memory, first, second)
        except (OSError, OverflowError):
            use = PathUse("")
        if use:
            yield use
        with suppress(FileNotFoundError):
            fcntl.ioctl(listener, _RESPOND, struct.pack("QqiI", id, 0, 0, _CONTINUE))


def _read_call(call: _Call, thread: str, memory: int, first: int, second: int) -> PathUse | None:
    """Read a call's arguments. Gives None if it only concerns a file that is open already."""
    if call is _Call.OTHER or not os.path.exists(thread):  # A forked process has its own memory.
        return PathUse("")
    if call is _Call.CONNECT:
        (family,) = struct.unpack("H", os.pread(memory, 2, second))
        return PathUse(_text_at(memory, second + 2) if family == _UNIX_SOCKET else "")
    folder, address = _WORKING_FOLDER, first
    if call in (_Call.OPEN_AT, _Call.LOOK_AT):
        folder, address = ctypes.c_int(first).value, second
    path = _text_at(memory, address) if address else ""
    if not path:
        return None
    if not os.path.isabs(path):
        start = "cwd" if folder == _WORKING_FOLDER else f"fd/{folder}"
        path = os.path.join(os.readlink(f"{thread}/{start}"), path)
    return PathUse(path, only_looks=call in (_Call.LOOK, _Call.LOOK_AT))


def _text_at(memory: int, address: int) -> str:
    return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])


def _kernel_version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
