"""Tell at once when a scheduler with our home has died, so that none waits for its lease to end."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


class LeaderWatch:
    """Each scheduler locks a file while it lives. The kernel unlocks it however it dies."""

    def __init__(self, home: Path, holder: str) -> None:
        self._folder = home / "schedulers"
        with suppress(OSError):  # On a full disk, the lease still runs out by itself.
            self._folder.mkdir(exist_ok=True)
            fcntl.flock(os.open(self._folder / holder, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)

    def the_dead(self) -> Iterator[str]:
        """Each is forgotten once the caller has asked for the next."""
        for path in self._folder.glob("*"):
            with suppress(OSError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path.name
                path.unlink()
