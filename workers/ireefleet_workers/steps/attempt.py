"""What a step works with: a scratch folder, artifacts, supervised children and a log."""

import os
import shlex
import shutil
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ireefleet_jobs.devices import Device
from ireefleet_jobs.job import Files
from ireefleet_jobs.orders import Order
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.tasks import CheckRequest
from ireefleet_jobs.tensors.sources import Stored
from ireefleet_jobs.tensors.types import Array, TensorType, raw_bytes
from ireefleet_jobs.toolchains import Toolchain
from ireefleet_jobs.value import Digest
from ireefleet_workers.blobs import BlobCache
from ireefleet_workers.children.process import Log, start
from ireefleet_workers.children.warm import RUNNER, Child, Kind, Pool
from ireefleet_workers.children.watchdog import Allowance, TaskFailedError, Watchdog
from ireefleet_workers.resources import default_threads
from ireefleet_workers.runner.wire import Buffer, Header
from ireefleet_workers.software import Installation, installed_toolchain
from ireefleet_workers.toolchains import provide


class Ended(NamedTuple):
    status: int
    output: str
    seconds: float
    peak_memory: int
    """The kernel's high-water mark, as last seen."""


@dataclass
class Attempt:
    order: Order
    device: Device | None
    scratch: Path
    blobs: BlobCache
    pool: Pool
    watchdog: Watchdog
    aborted: threading.Event
    command: str = ""
    log: str = ""
    made: dict[Digest, int] = field(default_factory=dict)
    held: list[Digest] = field(default_factory=list)
    """Pinned in the node's cache until the attempt is released."""
    _children: dict[Kind, Child] = field(default_factory=dict)

    def allowance(self, who: str, seconds: float | None = None) -> Allowance:
        limits = self.order.limits
        runs = self.order.request.step in (Step.VERIFY, Step.BENCHMARK)
        key = "run_timeout" if runs else "compile_timeout"
        return Allowance(who, seconds or getattr(limits, key), key, limits.memory, self.aborted)

    def hold(self, digest: Digest) -> bool:
        """Pin an artifact, and say whether the node has it."""
        self.blobs.pin([digest])
        self.held.append(digest)
        return self.blobs.has(digest)

    def lay_out(self, files: Files, folder: str) -> Path:
        """Copies, not links: foreign code must not be able to change the cache."""
        root = self.scratch / folder
        for name, digest in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.blobs.path(digest), root / name)
        return root

    def keep(self, path: Path) -> Digest:
        """Turn a file in the scratch folder into an artifact."""
        size, digest = path.stat().st_size, self.blobs.adopt(path)
        self.held.append(digest)
        self.made[digest] = size
        return digest

    def keep_copy(self, path: Path) -> Digest:
        return self.keep(Path(shutil.copyfile(path, self.blobs.staging_path())))

    def keep_all(self, root: Path, folder: str, but: Collection[str] = ()) -> Files:
        """Copies of the files in a folder, by their paths below `root`."""
        paths = {
            str(p.relative_to(root)): p for p in sorted((root / folder).rglob("*")) if p.is_file()
        }
        return {name: self.keep_copy(path) for name, path in paths.items() if name not in but}

    def keep_tensor(self, array: Array) -> Stored:
        path = self.blobs.staging_path()
        path.write_bytes(raw_bytes(array))
        return Stored(type=TensorType.of(array), digest=self.keep(path))

    @cached_property
    def toolchain(self) -> Installation:
        return self.provide(self.order.request.toolchain)

    def provide(self, toolchain: Toolchain | None) -> Installation:
        if toolchain is None:
            return installed_toolchain()
        try:
            return provide(toolchain, self.scratch.parent.with_name("toolchains"), self)
        except TaskFailedError as error:
            if (
                self.order.request.step is Step.INSTALL
                or error.failure.outcome is Outcome.CANCELLED
            ):
                raise
            # Another node could install it, so this is no verdict on the program.
            lost = error.failure.replace(outcome=Outcome.LOST, from_outside=True)
            raise TaskFailedError(lost) from None

    def run_tool(
        self,
        who: str,
        command: Sequence[str],
        cwd: Path,
        *,
        stdout: Path | None = None,
        seconds: float | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> Ended:
        """A signal or a limit raises `TaskFailedError`."""
        self.command = self.command or shlex.join([Path(command[0]).name, *command[1:]])
        log, began = Log(), time.monotonic()
        try:
            with stdout.open("wb") if stdout else nullcontext() as file:
                process = start(command, log, cwd, stdout=file, environment=environment)
            with self.watchdog.watching(process.pid, self.allowance(who, seconds), log) as watch:
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            ended = Ended(process.wait(), log.take(), time.monotonic() - began, watch.peak_memory)
        finally:
            log.close()
        self.log += ended.output
        if ended.status < 0 or watch.breach:
            raise TaskFailedError(watch.death(ended.status))
        return ended

    def ask(
        self,
        name: str,
        allowance: Allowance,
        request: Header,
        buffers: Sequence[Buffer] = (),
        threads: int | None = None,
    ) -> tuple[Header, list[bytearray]]:
        """Send a request to this attempt's warm runner, or its child for a frontend."""
        # Only importers load the compiler: a framework's child serves every toolchain.
        uses_iree = name == RUNNER or self.order.request.step is Step.IMPORT
        python_path = self.toolchain.python_path if uses_iree else ""
        if name == RUNNER:
            kind = Kind.for_request(request, python_path)
        else:
            kind = Kind(name, python_path, threads or default_threads())
        if kind not in self._children:
            self._children[kind] = self.pool.take(kind, self.order.fresh)
        return self.ask_child(self._children[kind], allowance, request, buffers)

    def ask_child(
        self, child: Child, allowance: Allowance, request: Header, buffers: Sequence[Buffer] = ()
    ) -> tuple[Header, list[bytearray]]:
        try:
            return child.ask(request, buffers, allowance, self.watchdog)
        finally:
            self.log += child.log.take()

    def may_blame_a_used_child(self) -> bool:
        """A runner may be broken unseen. A framework that still answers is taken at its word."""
        return any(
            child.uses and (kind.name == RUNNER or child.status is not None)
            for kind, child in self._children.items()
        )

    def release_children(self, *, after_failure: bool) -> None:
        """A runner is replaced after any fault, since a module can corrupt its memory unseen."""
        for kind, child in self._children.items():
            child.uses += not isinstance(self.order.request, CheckRequest)  # That leaves it sound.
            if after_failure and kind.name == RUNNER:
                self.pool.discard(child)
            else:
                self.pool.give_back(kind, child)
