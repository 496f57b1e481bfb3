"""The child's part in finding what a user's code reads. `attempts/outside_reads.py` judges that."""

import builtins
import os
import socket
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from ireefleet_workers.children.path_watch import submit_to_watch


def software_folders() -> list[str]:
    """Python's own library, and each package that the frontend has loaded."""
    archive = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    library = [path for path in sys.path if Path(path).name in ("lib-dynload", archive)]
    return [sysconfig.get_path("stdlib"), *library, *_loaded_packages()]


def _loaded_packages() -> Iterator[str]:
    for name, module in list(sys.modules.items()):
        known = {} if "." in name else getattr(module, "__dict__", {})
        for folder in known.get("__path__", ()):
            yield from (folder, f"{folder}.libs")  # Wheels keep shared libraries there.
        if known.get("__file__"):
            yield known["__file__"]


def start_watch(channel: socket.socket) -> None:
    """Hand the node what it needs to watch this process: one byte, with any descriptors."""
    descriptors = submit_to_watch()
    socket.send_fds(channel, [b"w"], descriptors)
    for each in descriptors:
        os.close(each)


class ForeignImports:
    """Notes when a source's own files import a package whose version is in no key.

    The kernel cannot tell: a package that is loaded already, or is absent, is never opened.
    """

    def __init__(self, keyed: Collection[str]) -> None:
        self.first = ""
        self.folder: Path | None = None
        """The source's."""
        self._known = {*keyed, *sys.stdlib_module_names}

    def install(self) -> None:
        usual = builtins.__import__

        def noting(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if globals and not level and not self.first:
                self._note(name.partition(".")[0], str(globals.get("__file__")))
            return usual(name, globals, locals, fromlist, level)

        builtins.__import__ = noting

    def _note(self, package: str, importer: str) -> None:
        if package in self._known or not importer.startswith(f"{self.folder}/"):
            return
        assert self.folder
        if not ((self.folder / package).is_dir() or (self.folder / f"{package}.py").is_file()):
            self.first = package
