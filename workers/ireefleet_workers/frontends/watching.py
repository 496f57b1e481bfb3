"""The child's part in finding what a user's code reads. `attempts/outside_reads.py` judges that."""

import builtins
import importlib
import os
import site
import socket
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ireefleet_workers.children.path_watch import submit_to_watch


def software_folders() -> list[str]:
    """List Python's own library, the installed packages, and ours.

    A framework imports many packages as it works. `ForeignImports` notes those that a source asks
    for itself.
    """
    archive = f"python{sys.version_info.major}{sys.version_info.minor}.zip"
    library = [path for path in sys.path if Path(path).name in ("lib-dynload", archive)]
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return [sysconfig.get_path("stdlib"), *library, *installed, *_loaded_packages()]


def _loaded_packages() -> Iterator[str]:
    """Yield the paths of the loaded packages, which may lie anywhere, as in an editable install."""
    for name, module in list(sys.modules.items()):
        known = {} if "." in name else getattr(module, "__dict__", {})
        yield from known.get("__path__", ())
        if known.get("__file__"):
            yield known["__file__"]


def start_watch(channel: socket.socket) -> None:
    """Hand the node what it needs to watch this process: one byte, with any descriptors."""
    descriptors = submit_to_watch()
    socket.send_fds(channel, [b"w"], descriptors)
    for each in descriptors:
        os.close(each)


class ForeignImports:
    """Notes when a source's own files, or a pickle, import a package whose version is in no key."""

    def __init__(self, keyed: Collection[str]) -> None:
        self.first = ""
        self.folder: Path | None = None
        """The source's."""
        self._known = {*keyed, *sys.stdlib_module_names}

    def install(self) -> None:
        usual_import, usual_import_module = builtins.__import__, importlib.import_module

        def noting_import(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if globals and not level and self._is_the_sources(globals):
                self._note(name)
            return usual_import(name, globals, locals, fromlist, level)

        def noting_import_module(name: str, package: str | None = None) -> ModuleType:
            if not name.startswith(".") and self._is_the_sources(sys._getframe(1).f_globals):
                self._note(name)
            return usual_import_module(name, package)

        def noting_pickles(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "pickle.find_class":
                self._note(arguments[0])

        builtins.__import__ = noting_import
        importlib.import_module = noting_import_module
        sys.addaudithook(noting_pickles)

    def _is_the_sources(self, globals: dict[str, Any]) -> bool:
        return str(globals.get("__file__")).startswith(f"{self.folder}/")

    def _note(self, module: str) -> None:
        package = module.partition(".")[0]
        if self.first or package in self._known or not self.folder:
            return
        if not ((self.folder / package).is_dir() or (self.folder / f"{package}.py").is_file()):
            self.first = package
