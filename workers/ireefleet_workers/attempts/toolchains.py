"""A node's further toolchains: each is installed once, into a folder of its own."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from packaging.version import Version

from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.iree.toolchains import (
    DISTRIBUTIONS,
    Toolchain,
    is_release,
    is_supported,
)
from ireefleet_jobs.resolve.job import Files
from ireefleet_workers.base.software import COMPILER, RUNTIME, InstalledToolchain
from ireefleet_workers.children.process import ToolExit
from ireefleet_workers.children.watchdog import failed
from ireefleet_workers.machine.locks import locking

_PIP = (sys.executable, "-P", "-m", "pip", "--disable-pip-version-check", "--no-input")
_UNREACHABLE = re.compile(r"Retrying|NewConnectionError")
_PATIENCE = 1200.0
_MOST_KEPT = 8
_SPARED_FOR = 86400.0
"""One that was used so lately may be in use now, and stays however many there are."""


class InstallingAttempt(Protocol):
    """What an installation uses of the attempt that needs it."""

    aborted: threading.Event
    command: str
    log: str

    def lay_out(self, files: Files, folder: str) -> Path: ...

    def run_tool(
        self,
        who: str,
        command: Sequence[str],
        cwd: Path,
        *,
        seconds: float,
        environment: Mapping[str, str],
        is_confined: bool,
    ) -> ToolExit: ...


def provide(toolchain: Toolchain, folder: Path, attempt: InstallingAttempt) -> InstalledToolchain:
    """A folder appears only once it is whole, so whoever finds it needs no lock."""
    build = digest_of(toolchain.model_dump_json(include={"wheels"}).encode())[-16:]
    root = folder / (build if toolchain.wheels else toolchain.name)
    if not root.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with locking(folder / f".{root.name}.lock", attempt.aborted):
            if not root.is_dir():
                _install(toolchain, root, attempt)
                _forget_unused(folder)
    os.utime(root)
    return InstalledToolchain(toolchain.name, build, root, root, is_own=False)


def published_releases() -> list[str]:
    """Those that this machine's package index has both halves of, oldest first."""
    halves = []
    for name in DISTRIBUTIONS:
        command = [*_PIP, "index", "versions", name, "--retries=2", "--timeout=20"]
        listed = subprocess.run(command, capture_output=True, text=True, cwd="/", check=False)
        if not (versions := re.search(r"Available versions: (.*)", listed.stdout)):
            raise UnavailableError(
                f"The package index lists no {name}: {_complaint(listed.stderr)} "
                "Check pip's settings on the fleet's machine."
            )
        halves.append(set(filter(is_release, versions[1].split(", "))))
    return sorted(filter(is_supported, set.intersection(*halves)), key=Version)


def _install(toolchain: Toolchain, root: Path, attempt: InstallingAttempt) -> None:
    shutil.rmtree(partial := root.with_name(f".{root.name}.part"), ignore_errors=True)
    wanted = [f"{name}=={toolchain.name}" for name in DISTRIBUTIONS]
    if toolchain.wheels:
        wheels = attempt.lay_out(toolchain.wheels, "wheels")
        wanted = ["--no-index", *(str(wheels / name) for name in toolchain.wheels)]
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", f"--target={partial}"]
    # pip alone gets these, which may hold an index's password. It runs nothing from a wheel.
    access = {
        k: v for k, v in os.environ.items() if re.match(r"PIP_|(?i:\w+_proxy$)|REQUESTS_CA", k)
    }
    command, log = attempt.command, attempt.log
    attempt.command, attempt.log = "pip install", ""
    try:
        ended = attempt.run_tool(
            "The installer",
            [*_PIP, "install", *options, *wanted],
            root.parent,
            seconds=_PATIENCE,
            environment=access,
            is_confined=False,
        )
        if ended.status or not all((partial / part).exists() for part in (COMPILER, RUNTIME)):
            advice = (
                "Register wheels for this platform"
                if toolchain.wheels
                else "`ireefleet toolchain releases` lists those that can"
            )
            raise failed(
                Fault.NODE_ERROR if _UNREACHABLE.search(ended.output) else Fault.REFUSED,
                f"IREE {toolchain.name} cannot be installed: {_complaint(ended.output)} {advice}.",
            )
        os.sync()
        partial.rename(root)
    finally:
        attempt.command, attempt.log = command, log + _without_passwords(attempt.log)
        shutil.rmtree(partial, ignore_errors=True)


def _complaint(output: str) -> str:
    if _UNREACHABLE.search(output):
        return "the package index cannot be reached."
    errors = re.findall(r"ERROR: (.*)", output) or ["it lacks a compiler or a runtime"]
    return shorten(_without_passwords(errors[-1]).rstrip("."), 300) + "."


def _without_passwords(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _forget_unused(folder: Path) -> None:
    used_at = {path: path.stat().st_mtime for path in folder.glob("[!.]*")}
    for path in sorted(used_at, key=used_at.__getitem__)[:-_MOST_KEPT]:
        if time.time() - used_at[path] > _SPARED_FOR:
            shutil.rmtree(path.rename(path.with_name(f".{path.name}.old")), ignore_errors=True)
