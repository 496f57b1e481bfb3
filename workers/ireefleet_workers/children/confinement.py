"""Confine the calling thread, and all that it starts: Landlock, no capabilities, and seccomp.

Landlock can only allow. So a path is kept out by allowing all that lies around it: the other
entries of each folder above it. Those folders themselves cannot be listed or added to.
"""

import ctypes
import errno
import glob
import os
import struct
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope

_LIBC = ctypes.CDLL(None, use_errno=True)

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_WRITE = (
    AccessFS.WRITE_FILE
    | AccessFS.TRUNCATE
    | AccessFS.REFER
    | AccessFS.REMOVE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_SOCK
    | AccessFS.MAKE_FIFO
    | AccessFS.MAKE_SYM
)
_CONNECT = AccessFS.RESOLVE_UNIX
_HANDLED = _READ | _WRITE | _CONNECT | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK
_OF_A_FILE = (
    AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE | _CONNECT
)
_USE = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.WRITE_FILE | AccessFS.TRUNCATE

# By name, since root needs no capability to read a whole disk through its device file.
DEVICE_FILES = (
    *("null", "zero", "full", "random", "urandom"),
    *("nvidia*", "nvmap", "nvhost*", "nvgpu", "dri", "kfd", "dxg", "accel"),
    *("mali*", "kgsl*", "udmabuf", "dma_heap"),
)
_SOCKETS = ("/run/nscd", "/run/systemd/resolve", "/run/nvidia-persistenced", "/tmp/nvidia-mps")

_NEEDED_ABI = {
    3: "keep children from truncating files",
    6: "keep children from signalling the fleet's processes",
    9: "keep children from the fleet's Unix sockets",
}

# For each machine: its name to seccomp, and its numbers for the calls seccomp and socket.
_SYSTEM_CALLS = {"x86_64": (0xC000003E, 317, 41), "aarch64": (0xC00000B7, 277, 198)}


@dataclass(frozen=True)
class Confinement:
    """What one child may touch. All paths are absolute, and have no symbolic links."""

    is_strict: bool
    hidden: Sequence[str]
    read_only: Sequence[str]
    readable: Sequence[str] = ()
    own: Sequence[str] = ()
    """These, and the readable ones, may lie inside hidden ones."""
    listable: Sequence[str] = ()
    """Folders that hold both Python's packages and something hidden."""

    def enforce(self, *, with_own_proc: bool = False) -> None:
        """For good. NVIDIA's driver names its threads through `/proc/self`, hence that option."""
        if landlockpy.supported():
            self._restrict_files(with_own_proc)
        _drop_capabilities()
        if self.is_strict and os.uname().machine in _SYSTEM_CALLS:
            _refuse_network_sockets()

    def _restrict_files(self, with_own_proc: bool) -> None:
        with Ruleset(
            handled_fs=_HANDLED,
            handled_net=None if self.is_strict else AccessNet.NONE,
            scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET,
        ) as ruleset:
            for path, access in self._rules():
                with suppress(FileNotFoundError, PermissionError):  # Gone, or not ours to allow.
                    ruleset.allow_path(path, access if os.path.isdir(path) else access & _OF_A_FILE)
            if with_own_proc:
                os.open("/proc/self", os.O_PATH)  # The rule lasts only while this is in use.
                ruleset.allow_path("/proc/self", _USE)
            ruleset.restrict()

    def _rules(self) -> Iterator[tuple[str, AccessFS]]:
        hidden = {*self.hidden, "/dev"}
        yield from ((path, _READ) for path in (*_around(hidden), *self.readable))
        yield from ((path, AccessFS.READ_DIR) for path in self.listable)
        if not self.is_strict:
            yield from ((path, _WRITE) for path in _around(hidden | set(self.read_only)))
            yield "/dev/shm", _READ | _WRITE
        yield from ((path, _READ | _WRITE | _CONNECT) for path in self.own)
        yield from ((path, _CONNECT) for path in _SOCKETS)
        for pattern in DEVICE_FILES:
            yield from ((path, _USE) for path in glob.glob(f"/dev/{pattern}"))


def shortfall() -> str:
    """What this kernel cannot enforce; empty if it can enforce all."""
    if not landlockpy.supported():
        return (
            "This kernel has no Landlock, so children can read and write all that the node's user "
            "can. It needs Linux 5.13 or newer, with `landlock` in the boot option lsm=."
        )
    version = landlockpy.abi_version()
    lacking = [what for needed, what in _NEEDED_ABI.items() if version < needed]
    if not lacking:
        return ""
    return f"This kernel's Landlock (ABI {version}) cannot {', or '.join(lacking)}."


def _around(excluded: Collection[str]) -> Iterator[str]:
    """The fewest paths that together cover everything but these."""
    above = {folder for path in excluded for folder in _folders_above(path)}
    for folder in above:
        if any(each in excluded for each in (folder, *_folders_above(folder))):
            continue
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not (entry.path in above or entry.path in excluded or entry.is_symlink()):
                    yield entry.path


def _folders_above(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))


def _drop_capabilities() -> None:
    """With no new privileges, not even root gets them back by starting a program."""
    no_new_privileges, version_3 = 38, 0x20080522
    _require(_LIBC.prctl(no_new_privileges, 1, 0, 0, 0))
    _require(_LIBC.capset(struct.pack("Ii", version_3, 0), bytes(24)))


def _refuse_network_sockets() -> None:
    """Landlock knows plain TCP and UDP only, and a multipath socket can reach any TCP port."""
    machine, seccomp, socket = _SYSTEM_CALLS[os.uname().machine]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    x32_calls, io_uring_setup, unix, netlink = 0x40000000, 425, 1, 16
    # Each is an operation, how many steps to skip if it holds and if not, and its operand.
    steps = [
        (load, 0, 0, 4),  # The machine.
        (if_equal, 0, 7, machine),
        (load, 0, 0, 0),  # The call.
        (if_at_least, 5, 0, x32_calls),
        (if_equal, 4, 0, io_uring_setup),  # It can open sockets too.
        (if_equal, 0, 4, socket),
        (load, 0, 0, 16),  # The first argument: the socket's family.
        (if_equal, 2, 0, unix),
        (if_equal, 1, 0, netlink),
        (answer, 0, 0, 0x00050000 | errno.EACCES),
        (answer, 0, 0, 0x7FFF0000),  # Allowed.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_filter, keep_speculation = 1, 4  # Without that, older kernels slow the process down.
    _require(_LIBC.syscall(seccomp, set_filter, keep_speculation, program))


def _require(status: int) -> None:
    if status:
        raise OSError(number := ctypes.get_errno(), f"cannot confine: {os.strerror(number)}")
