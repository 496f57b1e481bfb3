"""Confine the calling thread, and all that it starts, to what is allowed by name."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope

from ireefleet_workers.children import system_calls

# Plain numbers, since arithmetic on flags would take much of the time that a ruleset takes.
_LIST = int(AccessFS.READ_DIR)
_READ = int(AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE)
_CONNECT = int(AccessFS.RESOLVE_UNIX)
# Not symbolic links: the node lays out files in a child's folders, and one could lead it astray.
_WRITE = int(
    AccessFS.WRITE_FILE
    | AccessFS.TRUNCATE
    | AccessFS.REFER
    | AccessFS.REMOVE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_SOCK
    | AccessFS.MAKE_FIFO
)
_NEVER = int(AccessFS.MAKE_SYM | AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK)
_OF_A_FILE = _CONNECT | int(
    AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
)
USE = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
"""What a child may do with a device file, and in its own folder of /proc."""

# By name, since root needs no capability to read a whole disk through its device file.
_DEVICE_FILES = re.compile(
    r"null|zero|full|u?random|nvidia.*|nvmap|nvhost.*|nvgpu|dri|kfd|dxg|accel"
    r"|mali.*|kgsl.*|udmabuf|dma_heap"
)
_DRIVERS_SOCKETS = ("/run/nvidia-persistenced", "/run/nvidia-fabricmanager", "/tmp/nvidia-mps")


@dataclass(frozen=True)
class Confinement:
    """What one child may touch. All paths are absolute."""

    readable: Sequence[str]
    writable: Sequence[str]
    listable: Sequence[str] = ()
    has_network: bool = False

    def enforce(self, *, with_own_proc: bool = False) -> None:
        """Confine this thread for good. NVIDIA's driver needs `/proc/self` to name its threads."""
        with self.ruleset() as ruleset:
            if with_own_proc:
                os.open("/proc/self", os.O_PATH)  # The rule lasts only while this is open.
                ruleset.allow_path("/proc/self", USE)
            system_calls.restrict(landlock_abi=ruleset.abi_version, has_network=self.has_network)
            ruleset.restrict()

    def ruleset(self) -> Ruleset:
        """Landlock's rules, not yet enforced. The caller closes them."""
        ruleset = Ruleset(
            handled_fs=AccessFS(_READ | _WRITE | _CONNECT | _NEVER),
            handled_net=AccessNet.NONE if self.has_network else None,
            scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET,
        )
        for path, access in self._rules():
            with suppress(FileNotFoundError, PermissionError):  # Gone, or not ours to allow.
                fitting = access if os.path.isdir(path) else access & _OF_A_FILE
                ruleset.allow_path(path, AccessFS(fitting))
        return ruleset

    def _rules(self) -> Iterator[tuple[str, int]]:
        yield from ((path, _READ) for path in self.readable)
        yield from ((path, _LIST) for path in self.listable)
        yield from ((path, _READ | _WRITE | _CONNECT) for path in self.writable)
        yield from ((path, _CONNECT) for path in _DRIVERS_SOCKETS)
        # Listed for each child, since drivers make their device files when they are first used.
        for name in filter(_DEVICE_FILES.fullmatch, os.listdir("/dev")):
            yield f"/dev/{name}", int(USE)


def why_impossible() -> str:
    """Why this machine cannot confine children; empty if it can."""
    if not landlockpy.supported():
        return (
            "This kernel has no Landlock. That needs Linux 5.13 or newer with `landlock` in the "
            "boot option lsm=, and in a container, a seccomp profile that allows its calls."
        )
    if os.uname().machine not in system_calls.MACHINES:
        return f"ireefleet has no filter for the system calls of {os.uname().machine}."
    return ""
