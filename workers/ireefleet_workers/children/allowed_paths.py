"""What every confined child may read: the system, Python's packages and the drivers."""

import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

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
    """All of a folder of installed packages, but only the code in a project's folder.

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
