"""What SQLite needs of its disk: that one machine uses it, and some room for `gc` when it is full.

Its write-ahead log works only for the processes of one machine. So each machine that has a store on
a network file system open holds a lock on a file of its own name beside it. And it must write to
that log before it can delete anything, and even to open the store.
"""

import fcntl
import logging
import os
import shutil
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from ireefleet_jobs.base.errors import UnavailableError

log = logging.getLogger(__name__)

_NETWORK_KINDS = (
    *("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "afs", "9p", "wekafs", "panfs"),
    *("fuse.sshfs", "fuse.glusterfs", "fuse.ceph", "fuse.juicefs", "fuse.gcsfuse"),
)
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
"""Options of a mount with which no machine sees another's locks."""
ADVICE = "Set IREEFLEET_HOME to a folder on a local disk, or IREEFLEET_DB to a PostgreSQL database."
_SIZE = 4 << 20
"""Less than the room below which work pauses, so that giving it up starts no work."""


def network_mount(path: Path) -> tuple[str, set[str]] | None:
    """The kind and the options of the file system that holds it, if that is on the network."""
    path = path.resolve()
    above = (m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint))
    mount = max(reversed(list(above)), key=lambda each: len(each.mountpoint), default=None)
    if mount is None or not mount.fstype.startswith(_NETWORK_KINDS):
        return None
    return mount.fstype, set(mount.opts.split(","))


@cache
def keep_to_this_machine(database: Path) -> None:
    """Claim a store for this machine while this process lives. Raise if another has it open."""
    if not (mount := network_mount(database)):
        return
    kind, options = mount
    folder = Path(f"{database}.machines")
    folder.mkdir(exist_ok=True)
    own = folder / socket.gethostname()
    is_first = not own.exists()
    # Ours comes first, so that of two machines which start at once, at least one sees the other.
    held = os.open(own, os.O_CREAT | os.O_RDWR)
    fcntl.flock(held, fcntl.LOCK_SH)
    are_locks_shared = not (options & _LOCAL_LOCKS or kind.startswith("fuse"))
    for other in folder.iterdir():
        if other != own and (not are_locks_shared or _is_locked(other)):
            os.close(held)
            if is_first:
                own.unlink(missing_ok=True)
            way_out = "" if are_locks_shared else f" If it no longer does, remove {other}."
            raise UnavailableError(
                f"The store {database} is on {kind}, and {other.name} uses it. SQLite would be "
                f"corrupted by two machines at once.{way_out} {ADVICE}"
            )

    if is_first:
        log.warning(
            "%s is on %s, so only one machine may use it at a time. %s", database, kind, ADVICE
        )


def _is_locked(path: Path) -> bool:
    with path.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def adjust_reserve(database: Path) -> None:
    """Give the room up if the disk is full, and set it aside again once there is plenty."""
    path = database.with_name(f"{database.name}.reserve")
    with suppress(OSError):
        free = shutil.disk_usage(database.parent).free
        if free < _SIZE:
            path.unlink()
        elif free > 4 * _SIZE and not path.exists():
            with path.open("xb") as file:
                os.posix_fallocate(file.fileno(), 0, _SIZE)
