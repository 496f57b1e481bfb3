"""Where a home's own servers listen right now. Only they may be sent its admin's token.

A server holds a lock on a file that is named for its address, for as long as it has the port.
So the record of a server that has died vouches for nobody who takes that port afterwards.
"""

import fcntl
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ireefleet_workers.base.privacy import make_private_folder

_LOOPBACKS_OF_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@contextmanager
def recorded_as_own(home: Path, listener: socket.socket) -> Iterator[None]:
    host, port = listener.getsockname()[:2]
    path = _record_of(home, _LOOPBACKS_OF_WILDCARDS.get(host, host), port)
    make_private_folder(path.parent)
    # The copy keeps the port ours until the lock is gone, whenever the original is closed.
    with listener.dup(), path.open("a+b") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def own_server_at(home: Path, host: str, port: int) -> str | None:
    """The loopback address by which this host and port lead to a server of this home, if any.

    `localhost` has two addresses, and a stranger may listen on the other one.
    """
    for address in ("127.0.0.1", "::1") if host == "localhost" else (host,):
        if is_loopback(address) and _is_locked(_record_of(home, address, port)):
            return address
    return None


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _record_of(home: Path, address: str, port: int) -> Path:
    """Machines and containers may share a home, but each has a loopback of its own."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network = Path("/proc/self/ns/net").stat().st_ino
    return home / "servers" / f"{boot} {network} {address} {port}"


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
