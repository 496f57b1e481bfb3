"""Keep the machine's other accounts from the folders and files that hold models and secrets."""

import re
import stat
from contextlib import suppress
from pathlib import Path

_OF_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OURS_IN_A_HOME = re.compile(
    r"fleet\.db([-.].+)?|artifacts|staging|node|fleets|schedulers|servers|scheduler\.log"
    r"|admin-token|ray-token"
)


def make_home(home: Path) -> None:
    """Make a fleet's home, or close one that others can enter.

    A folder that also holds the user's own files, such as `/tmp` or a project, keeps its mode.
    There, each of our entries is closed instead.
    """
    home.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    if not home.stat().st_mode & _OF_OTHERS:
        return
    entries = list(home.iterdir())
    ours = [entry for entry in entries if _OURS_IN_A_HOME.fullmatch(entry.name)]
    is_shared_by_all = home.stat().st_mode & stat.S_ISVTX
    if len(ours) == len(entries) and not is_shared_by_all:
        close_to_others(home)
    for entry in ours:
        close_to_others(entry)


def make_private_folder(folder: Path) -> None:
    folder.mkdir(mode=stat.S_IRWXU, parents=True, exist_ok=True)
    close_to_others(folder)


def make_private_file(path: Path) -> None:
    """Make an empty file if there is none. It is never open to others, not even for a moment."""
    if not path.exists():
        path.touch(mode=stat.S_IRUSR | stat.S_IWUSR)
    close_to_others(path)


def close_to_others(path: Path) -> None:
    """Leave a file or a folder to its owner, if it exists and is ours to change."""
    with suppress(OSError):
        mode = stat.S_IMODE(path.stat().st_mode)
        if mode & _OF_OTHERS:
            path.chmod(mode & ~_OF_OTHERS)
