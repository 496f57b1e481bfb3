"""SQLite's write-ahead log works only for the processes of one machine.

So a store on a network file system is kept to one machine at a time. Each machine that has it
open holds a lock on a file of its own name beside it.
"""

import fcntl
import logging
import os
import socket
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
    """For as long as this process lives. Raises if another machine has the store open."""
    if not (mount := network_mount(database)):
        return
    kind, options = mount
    (folder := Path(f"{database}.machines")).mkdir(exist_ok=True)
    own = folder / socket.gethostname()
    is_first = not own.exists()
    # Ours comes first, so that of two machines which start at once, at least one sees the other.
    fcntl.flock(held := os.open(own, os.O_CREAT | os.O_RDWR), fcntl.LOCK_SH)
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
