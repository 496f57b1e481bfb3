"""A node's policy: what its children may read and write, and what it keeps from them."""

import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from pathlib import Path

import platformdirs

from ireefleet_jobs.base.confinement import ConfinementMode, Grants
from ireefleet_jobs.base.errors import RequestError
from ireefleet_workers.children.confinement import Confinement, why_impossible

# Little of /etc, /proc and /sys, where a node that runs as root would find the machine's secrets.
# Each pattern is a folder, and the names in it.
_SYSTEM = {
    "/": "usr bin sbin lib lib32 lib64 nix/store gnu/store",
    "/etc": (
        "ld.so.cache ld.so.preload localtime passwd group nsswitch.conf mime.types "
        "*-release *_version locale.alias fonts python3* "
        "ssl/openssl.cnf pki/tls/openssl.cnf crypto-policies"
    ),
    "/proc": (
        "cpuinfo meminfo stat loadavg uptime version filesystems devices modules misc driver "
        "sys/vm sys/kernel/osrelease sys/kernel/pid_max sys/kernel/random sys/dev"
    ),
    "/sys": "bus class dev devices module fs/cgroup kernel/mm",
}
_DRIVERS = {
    "/etc": "vulkan glvnd OpenCL drirc amd nvidia/nvidia-application-profiles-rc*",
    "/opt": "rocm* amdgpu* cuda* nvidia",
    "/run": "opengl-driver",
    "~": ".local/share/vulkan .config/vulkan .drirc",
}
_FOR_THE_NETWORK = {
    "/etc": (
        "hosts host.conf resolv.conf gai.conf services protocols "
        "ssl/certs ssl/cert.pem pki/tls/certs pki/ca-trust ca-certificates"
    ),
}
_VULKAN_MANIFEST_VARIABLES = ("VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES", "VK_ICD_FILENAMES")
_DRIVER_VARIABLES = (
    *("LD_LIBRARY_PATH", "ROCM_PATH", "IREE_HIP_DYLIB_PATH", "IREE_HAL_VULKAN_LIBVULKAN_PATH"),
    *("VK_LAYER_PATH", "VK_ADD_LAYER_PATH", "__EGL_VENDOR_LIBRARY_FILENAMES"),
    *_VULKAN_MANIFEST_VARIABLES,
)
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


def of_the_system() -> list[Path]:
    return _matching(_SYSTEM)


def for_the_network() -> list[Path]:
    """What it takes to look up a host and to trust its certificate."""
    return [*_matching(_FOR_THE_NETWORK), *_named_in(("SSL_CERT_FILE", "SSL_CERT_DIR"))]


def of_drivers() -> list[Path]:
    """The usual places, and those that the loader's settings or a driver's variables name."""
    return [
        *_matching(_DRIVERS),
        *_named_in(_DRIVER_VARIABLES),
        *_of_the_loader(),
        *_of_vulkan_manifests(),
    ]


def of_python() -> list[Path]:
    """The interpreter, and what it can import. A prefix may also hold settings and data."""
    prefixes = {Path(sys.prefix), Path(sys.base_prefix)}
    parts = ("bin", "lib", "lib64", "share", "pyvenv.cfg")
    found = [prefix / part for prefix in prefixes for part in parts]
    for entry in searched_by_python():
        found += _importable_in(entry) if entry.is_dir() else [entry]
    return [*found, *_of_editable_installs()]


def searched_by_python() -> list[Path]:
    return [Path(entry) for entry in sys.path if Path(entry).is_absolute()]


def _importable_in(folder: Path) -> list[Path]:
    """List all of a folder of installed packages, but only the code in a project's folder.

    `PYTHONPATH` and editable installs name projects, which also hold such files as `.env`.
    """
    libraries = {Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")}
    libraries |= set(map(Path, [*site.getsitepackages(), site.getusersitepackages()]))
    if any(map(folder.is_relative_to, libraries)):
        return [folder]
    if any(folder.glob("*.dist-info")):  # As `pip install --target` leaves it.
        return list(folder.glob("[!.]*"))
    packages = [marker.parent for marker in folder.glob("*/__init__.py")]
    return [*packages, *folder.glob("*.py"), *folder.glob("*.so"), *folder.glob("*.egg-info")]


def _of_editable_installs() -> Iterator[Path]:
    """Setuptools may map their packages through an import hook, and not through the path."""
    for distribution in metadata.distributions():
        with suppress(ValueError, ImportError):
            origin = json.loads(distribution.read_text("direct_url.json") or "{}")
            if not origin.get("dir_info", {}).get("editable"):
                continue
            for name in (distribution.read_text("top_level.txt") or "").split():
                spec = importlib.util.find_spec(name)
                if spec and spec.origin:
                    yield from map(Path, spec.submodule_search_locations or [spec.origin])


def _of_the_loader() -> Iterator[Path]:
    for settings in (Path("/etc/ld.so.conf"), *Path("/etc/ld.so.conf.d").glob("*.conf")):
        with suppress(OSError):
            yield from map(Path, re.findall(r"^\s*(/[^\s#]+)", settings.read_text(), re.MULTILINE))


def _of_vulkan_manifests() -> Iterator[Path]:
    """The folder of each driver's library, where a manifest gives its path."""
    usual = _matching({"/etc": "vulkan/icd.d", "~": ".local/share/vulkan/icd.d"})
    for place in (*usual, *_named_in(_VULKAN_MANIFEST_VARIABLES)):
        for manifest in place.glob("*.json") if place.is_dir() else [place]:
            with suppress(OSError, ValueError, LookupError, TypeError):
                library = json.loads(manifest.read_text())["ICD"]["library_path"]
                if "/" in library:
                    yield (manifest.parent / library).parent


def _matching(patterns: dict[str, str]) -> list[Path]:
    found: list[Path] = []
    for folder, names in patterns.items():
        for name in names.split():
            with suppress(OSError, RuntimeError):  # It may be closed to us, or we have no home.
                found += Path(folder).expanduser().glob(name)
    return found


def _named_in(variables: Iterable[str]) -> list[Path]:
    words = (word for name in variables for word in re.split("[:;]", os.environ.get(name, "")))
    return [Path(word) for word in words if word.startswith("/")]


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
            granted += self._without_secrets(_existing(for_the_network()))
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
                *of_the_system(),
                *of_python(),
                *of_drivers(),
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
        searched = _existing(searched_by_python())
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
