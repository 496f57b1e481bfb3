"""One OS lock per physical device, which holds across every fleet on the machine."""

import fcntl
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ireefleet_jobs.outcomes import Outcome
from ireefleet_workers.children.watchdog import failed


@contextmanager
def holding_for(physical: str, alone: str, aborted: threading.Event) -> Iterator[None]:
    """The device and then the CPU, which work on a GPU uses too. One order rules out deadlock."""
    with ExitStack() as held:
        for each in dict.fromkeys((physical, "cpu")):
            is_alone = alone == "node" or (alone == "device" and each == physical)
            held.enter_context(holding(each, alone=is_alone, aborted=aborted))
        yield


@contextmanager
def holding(physical: str, *, alone: bool, aborted: threading.Event) -> Iterator[None]:
    """Use a device beside other work, or alone.

    Everyone passes a turnstile first. A benchmark stands in it while the others finish, so a
    stream of short tasks cannot keep it out for ever.
    """
    path = "{}/ireefleet-{}".format(tempfile.gettempdir(), re.sub(r"[^\w-]", "_", physical))
    with ExitStack() as held:
        with locking(f"{path}.turnstile.lock", aborted):
            held.enter_context(locking(f"{path}.lock", aborted, is_shared=not alone))
        yield


@contextmanager
def locking(
    path: str | Path, aborted: threading.Event, *, is_shared: bool = False
) -> Iterator[None]:
    mode, pause = fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX, 0.0001
    try:  # Without O_CREAT first: Linux refuses that flag on another user's file in /tmp.
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_CREAT)
        with suppress(PermissionError):
            os.fchmod(fd, 0o444)
    try:
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(fd, mode | fcntl.LOCK_NB)
                break
            if aborted.wait(pause := min(2 * pause, 0.05)):
                raise failed(Outcome.CANCELLED, "It was cancelled.")
        yield
    finally:
        os.close(fd)
