"""A little room beside a SQLite store, set aside so that `gc` can work on a full disk.

SQLite must write to its log before it can delete anything, and even to open the store.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_SIZE = 4 << 20
"""Less than the room below which work pauses, so that giving it up starts no work."""


def adjust(database: Path) -> None:
    """Give the room up if the disk is full, and set it aside again once there is plenty."""
    path = database.with_name(f"{database.name}.reserve")
    with suppress(OSError):
        free = shutil.disk_usage(database.parent).free
        if free < _SIZE:
            path.unlink()
        elif free > 4 * _SIZE and not path.exists():
            with path.open("xb") as file:
                os.posix_fallocate(file.fileno(), 0, _SIZE)
