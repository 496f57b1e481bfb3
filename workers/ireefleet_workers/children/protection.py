"""What a node keeps from its children: the fleet's secrets, its store, its cache and its code."""

import os
import site
import sys
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import platformdirs

import ireefleet_jobs
import ireefleet_workers
from ireefleet_jobs.base.confinement import ConfinementMode
from ireefleet_workers.base.resources import locks_folder
from ireefleet_workers.children.confinement import Confinement, shortfall

_SECRETS = (
    *("~/.ray", "~/.ssh", "~/.aws", "~/.kube", "~/.docker", "~/.pgpass", "~/.postgresql"),
    *("~/.pg_service.conf", "~/.netrc", "~/.pip", "~/.config/pip", "~/.config/gcloud"),
    *("~/.cache/pip", "/etc/ireefleet", "/run/secrets", "/run/credentials"),
)
_VARIABLES_THAT_NAME_SECRETS = (
    *("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY", "PGPASSFILE", "PGSSLKEY", "PIP_CONFIG_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
)
_SYSTEM = (
    *("/bin", "/boot", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"),
    *("/var/spool", "/var/lib/dpkg"),
)
_DOWNLOADS = (".cache", ".keras")
"""Every other dot file of the user's may hold commands that a shell or Python would run."""


@dataclass(frozen=True)
class ConfinementPolicy:
    mode: ConfinementMode = ConfinementMode.OFF
    private: Sequence[str] = ()
    """Homes, databases, artifacts, keys and Ray's own folders."""

    @property
    def is_on(self) -> bool:
        return self.mode is not ConfinementMode.OFF

    def __str__(self) -> str:
        return f"{self.mode}. {shortfall()}" if self.is_on and shortfall() else str(self.mode)

    def for_child(
        self, own: Sequence[Path], readable: Sequence[Path | str] = ()
    ) -> Confinement | None:
        if not self.is_on:
            return None
        hidden, listable, code = [*self._hidden, *_of_other_fleets()], [], []
        for folder in self._code:
            if any(path.startswith(f"{folder}/") for path in hidden):
                listable.append(folder)
            elif folder not in hidden:
                code.append(folder)
        return Confinement(
            is_strict=self.mode is ConfinementMode.STRICT,
            hidden=hidden,
            read_only=[*self._read_only, *_dot_files()],
            readable=[*code, *map(str, readable)],
            own=[str(each) for each in own],
            listable=listable,
        )

    @cached_property
    def _hidden(self) -> list[str]:
        if self.mode is ConfinementMode.DEFAULT:  # A child cannot add to the user's home by itself.
            for name in _DOWNLOADS:
                with suppress(OSError):
                    Path(f"~/{name}").expanduser().mkdir(exist_ok=True)
        named = (os.environ.get(name) for name in _VARIABLES_THAT_NAME_SECRETS)
        usual_home = platformdirs.user_data_dir("ireefleet")
        return _existing([*self.private, usual_home, *_SECRETS, *named])

    @cached_property
    def _code(self) -> list[str]:
        """What a child must be able to load, even if it lies inside a home."""
        ours = (Path(each.__path__[0]).parent for each in (ireefleet_jobs, ireefleet_workers))
        return _existing([sys.prefix, sys.base_prefix, *map(str, ours), *_listed_in("PYTHONPATH")])

    @cached_property
    def _read_only(self) -> list[str]:
        searched = [*sys.path, *_listed_in("PATH"), *_listed_in("LD_LIBRARY_PATH")]
        return _existing([*_SYSTEM, *self._code, *searched, site.getusersitepackages()])


def _listed_in(variable: str) -> list[str]:
    return os.environ.get(variable, "").split(os.pathsep)


def _existing(paths: Iterable[str | None]) -> list[str]:
    resolved = {Path(path).expanduser().resolve() for path in paths if path}
    return sorted(str(path) for path in resolved if os.path.exists(path) and path.name)


def _dot_files() -> list[str]:
    """Asked for each child, as is the next: they come and go."""
    with suppress(OSError):
        home = os.path.realpath(os.path.expanduser("~"))
        names = (name for name in os.listdir(home) if name[0] == "." and name not in _DOWNLOADS)
        return [os.path.join(home, name) for name in (*names, ".profile")]
    return []


def _of_other_fleets() -> list[str]:
    """The devices' locks, and the folders of every Ray that ireefleet has started here."""
    found = []
    for folder in {*map(os.path.realpath, (tempfile.gettempdir(), locks_folder())), "/tmp"}:
        with suppress(OSError):
            found += [f"{folder}/{n}" for n in os.listdir(folder) if n.startswith("ireefleet-")]
    return found
