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
    name = re.sub(r"[^\w-]", "_", physical)
    with ExitStack() as held:
        with _locked(f"{name}.turnstile", fcntl.LOCK_EX, aborted):
            held.enter_context(_locked(name, fcntl.LOCK_EX if alone else fcntl.LOCK_SH, aborted))
        yield


@contextmanager
def _locked(name: str, mode: int, aborted: threading.Event) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"ireefleet-{name}.lock")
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
            if aborted.wait(0.005):
                raise failed(Outcome.CANCELLED, "It was cancelled.")
        yield
    finally:
        os.close(fd)
