"""A node's policy: what it allows its children, and what it keeps from them even so."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import platformdirs

from ireefleet_jobs.base.confinement import ConfinementMode, Grants
from ireefleet_jobs.base.errors import RequestError
from ireefleet_workers.children import allowed_paths
from ireefleet_workers.children.confinement import Confinement, why_impossible

_SECRETS = (
    *("~/.ray", "~/.ssh", "~/.aws", "~/.kube", "~/.docker", "~/.pgpass", "~/.postgresql"),
    *("~/.pg_service.conf", "~/.netrc", "~/.pip", "~/.config/pip", "~/.config/gcloud"),
    *("~/.git-credentials", "~/.cache/huggingface/token", "~/.cache/huggingface/stored_tokens"),
    *("~/.cache/pip", "/etc/ireefleet", "/run/secrets", "/run/credentials"),
    *("/usr/etc", "/usr/src", "/usr/local/etc", "/usr/local/src", "/usr/local/var"),
)
"""These stay closed when a folder above them is allowed."""
_VARIABLES_THAT_NAME_SECRETS = (
    *("RAY_AUTH_TOKEN_PATH", "RAY_TLS_SERVER_KEY", "PGPASSFILE", "PGSSLKEY", "PIP_CONFIG_FILE"),
    *("AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
)


def require_confinable() -> None:
    """Raise unless this machine can confine children."""
    if reason := why_impossible():
        raise RequestError(
            f"Jobs cannot be confined here. {reason} To run them with all of this user's rights, "
            "give --confine off, or set IREEFLEET_CONFINE=off."
        )


@dataclass(frozen=True)
class ConfinementPolicy:
    mode: ConfinementMode = ConfinementMode.OFF
    private: Sequence[str] = ()
    """Homes, databases, artifacts, keys and Ray's own folders. No grant opens them."""
    grants: Grants = field(default_factory=Grants)

    def __post_init__(self) -> None:
        if self.is_on:
            require_confinable()

    @property
    def is_on(self) -> bool:
        return self.mode is not ConfinementMode.OFF

    @property
    def opens_the_users_home(self) -> bool:
        """Whether a grant opens a part of it, which code may then look for by way of `HOME`."""
        home = _users_home()
        return any(
            _is_in(path, home) or _is_in(home, path) for path in _resolved(self.grants.paths)
        )

    def __str__(self) -> str:
        if self.is_on and str(self.grants):
            return f"{self.mode}, and allows {self.grants}"
        return str(self.mode)

    def for_child(
        self, own: Sequence[Path], readable: Sequence[Path] = (), *, is_frontend: bool = False
    ) -> Confinement | None:
        """The network, if it is granted, is only for frontends: they run sources and references."""
        if not self.is_on:
            return None
        has_network = is_frontend and self.grants.has_network
        granted = self._granted(self.grants.readable)
        if has_network:
            granted += self._without_secrets(_existing(allowed_paths.for_the_network()))
        return Confinement(
            readable=[*self._readable, *granted, *map(str, readable)],
            writable=[*self._granted(self.grants.writable), *map(str, own)],
            listable=self._listable,
            has_network=has_network,
        )

    def _granted(self, paths: Sequence[str]) -> list[str]:
        return self._without_secrets(
            path for path in _existing(paths) if self._private.isdisjoint(path.parents)
        )

    @cached_property
    def _readable(self) -> list[str]:
        needed = _existing(
            [
                *allowed_paths.of_the_system(),
                *allowed_paths.of_python(),
                *allowed_paths.of_drivers(),
            ]
        )
        # A variable such as LD_LIBRARY_PATH may name the whole home, which nobody meant to grant.
        home = _users_home()
        return self._without_secrets(
            part for path in needed if path != home for part in _around(path, {home})
        )

    @cached_property
    def _listable(self) -> list[str]:
        """Python lists each folder that it imports from, even if it may read only a part."""
        searched = _existing(allowed_paths.searched_by_python())
        return [str(path) for path in searched if not self._is_covered(path)]

    def _is_covered(self, path: Path) -> bool:
        return path in self._private or any(_is_in(path, Path(each)) for each in self._readable)

    @cached_property
    def _private(self) -> set[Path]:
        return _resolved([*self.private, platformdirs.user_data_dir("ireefleet")])

    @cached_property
    def _hidden(self) -> set[Path]:
        named = filter(None, map(os.environ.get, _VARIABLES_THAT_NAME_SECRETS))
        return self._private | set(_existing([*_SECRETS, *named]))

    def _without_secrets(self, paths: Iterable[Path]) -> list[str]:
        """The fewest rules that allow these paths, but nothing hidden that lies below them."""
        parts = {
            part
            for path in paths
            if path not in self._private
            for part in _around(path, self._hidden)
        }
        return sorted(str(part) for part in parts if parts.isdisjoint(part.parents))


def _around(path: Path, hidden: Collection[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder with something hidden is allowed entry by entry."""
    if not any(each != path and _is_in(each, path) for each in hidden):
        yield path
        return
    with suppress(OSError):
        for entry in path.iterdir():
            if entry not in hidden and not entry.is_symlink():
                yield from _around(entry, hidden)


def _is_in(path: Path, folder: Path) -> bool:
    return path.parts[: len(folder.parts)] == folder.parts


def _users_home() -> Path:
    return Path(os.path.realpath(os.path.expanduser("~")))


def _resolved(paths: Iterable[str | Path]) -> set[Path]:
    return {Path(os.path.realpath(os.path.expanduser(path))) for path in paths if path}


def _existing(paths: Iterable[str | Path]) -> list[Path]:
    return [path for path in _resolved(paths) if os.path.exists(path)]
