"""What is installed here: the toolchain and the frameworks. Nothing is imported to find out."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import ireefleet_jobs
import ireefleet_workers
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.iree.toolchains import COMPILE_TOOL
from ireefleet_jobs.spec.frontends import FRONTENDS

COMPILER, RUNTIME = "iree/compiler/_mlir_libs/iree-compile", "iree/_runtime_libs"
LIST_FLAGS = "--help-hidden"
_JOBS, _WORKERS = (Path(each.__path__[0]) for each in (ireefleet_jobs, ireefleet_workers))


@dataclass(frozen=True)
class InstalledToolchain:
    """A toolchain on this machine."""

    version: str
    fingerprint: str
    root: Path
    """The folder that holds its `iree` package."""
    runtime_root: Path
    is_own: bool = True

    @property
    def compiler(self) -> Path:
        """The native program. The one on the PATH is a wrapper that costs 0.4 s a call."""
        return self.root / COMPILER

    @property
    def python_path(self) -> str:
        """What a child must look in first, to import this one."""
        return "" if self.is_own else str(self.root)

    def tool(self, name: str) -> Path:
        return self.runtime_root / RUNTIME / name

    @property
    def environment(self) -> dict[str, str]:
        """What its programs must be started with."""
        return {}


class InstalledBuild(InstalledToolchain):
    """The files of a build folder. Its root has a folder for each machine."""

    @property
    def compiler(self) -> Path:
        return self.tool(COMPILE_TOOL)

    @property
    def python_path(self) -> str:
        return ""

    def tool(self, name: str) -> Path:
        return self.root / os.uname().machine / name

    @property
    def environment(self) -> dict[str, str]:
        return loading_from(self.compiler.parent)


def loading_from(folder: Path) -> dict[str, str]:
    """The environment in which a program finds its libraries in that folder first."""
    folders = (str(folder), os.environ.get("LD_LIBRARY_PATH"))
    return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}


@cache
def installed_toolchain() -> InstalledToolchain:
    compiler, runtime = _find("iree-base-compiler"), _find("iree-base-runtime")
    if not compiler or not runtime or compiler.version != runtime.version:
        raise UnavailableError(
            "IREE's compiler and runtime must be installed, in one version. "
            "Run: pip install --upgrade iree-base-compiler iree-base-runtime"
        )
    return InstalledToolchain(
        version=compiler.version,
        fingerprint=_fingerprint(_build_of(each) for each in (compiler, runtime)),
        root=Path(str(compiler.locate_file(""))),
        runtime_root=Path(str(runtime.locate_file(""))),
    )


@cache
def known_flags() -> frozenset[str]:
    """The names of the flags that the installed compiler takes."""
    command = [str(installed_toolchain().compiler), LIST_FLAGS]
    return flags_in(subprocess.run(command, capture_output=True, text=True, check=False).stdout)


def flags_in(listing: str) -> frozenset[str]:
    """The names in what a compiler prints for `LIST_FLAGS`."""
    return frozenset(f"--{name}" for name in re.findall(r"^ +--?([\w.+-]+)", listing, re.MULTILINE))


@cache
def own_build() -> str:
    """Our version, with a fingerprint of what nodes and the scheduler must have in common."""
    sources = [*_sources_in(_WORKERS), *_sources_in(_JOBS)]
    return f"{metadata.version('ireefleet')} ({_fingerprint(sources)[:8]})"


def installed_frontends() -> dict[str, str]:
    """List the frontends that can run here, each with a fingerprint of its framework."""
    installed = {}
    for frontend in FRONTENDS.values():
        found = [_find(*names.split("|")) for names in frontend.distributions]
        if all(found):
            versions = [each.version for each in found if each]
            further = (_find(name) for name in frontend.optional_distributions)
            versions += (f"{each.name} {each.version}" for each in further if each)
            installed[frontend.name] = _fingerprint(versions)
    return installed


def _sources_in(folder: Path) -> list[str]:
    return [path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))]


def _find(*names: str) -> metadata.Distribution | None:
    return next((found for name in names for found in metadata.distributions(name=name)), None)


def _build_of(distribution: metadata.Distribution) -> str:
    """The wheel's own hashes of its files, which tell two builds of one version apart."""
    record = (distribution.read_text("RECORD") or "").splitlines()
    hashed = sorted(line for line in record if line.startswith("iree/") and ".pyc," not in line)
    return "\n".join([distribution.version, *hashed])


def _fingerprint(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]
