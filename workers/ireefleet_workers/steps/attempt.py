"""What a step works with: a scratch folder, artifacts, supervised children and a log."""

import os
import shlex
import shutil
import threading
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from ireefleet_jobs.devices import Device
from ireefleet_jobs.job import Files
from ireefleet_jobs.outcomes import Step
from ireefleet_jobs.tasks import CheckRequest, Order
from ireefleet_jobs.tensors.sources import Stored
from ireefleet_jobs.tensors.types import Array, TensorType, raw_bytes
from ireefleet_jobs.value import Digest
from ireefleet_workers.blobs import BlobCache
from ireefleet_workers.children.process import Log, start
from ireefleet_workers.children.warm import RUNNER, Child, Pool
from ireefleet_workers.children.watchdog import Allowance, TaskFailedError, Watchdog
from ireefleet_workers.runner.wire import Buffer, Header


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
    _children: dict[str, Child] = field(default_factory=dict)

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

    def run_tool(
        self, who: str, command: Sequence[str], cwd: Path, stdout: Path | None = None
    ) -> tuple[int, str]:
        """A program's exit status and output. A signal or a limit raises `TaskFailedError`."""
        self.command = self.command or shlex.join([Path(command[0]).name, *command[1:]])
        log = Log()
        try:
            with stdout.open("wb") if stdout else nullcontext() as file:
                process = start(command, log, cwd, stdout=file)
            with self.watchdog.watching(process.pid, self.allowance(who), log) as watch:
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            status, output = process.wait(), log.take()
        finally:
            log.close()
        self.log += output
        if status < 0 or watch.breach:
            raise TaskFailedError(watch.death(status))
        return status, output

    def ask(
        self, kind: str, allowance: Allowance, request: Header, buffers: Sequence[Buffer] = ()
    ) -> tuple[Header, list[bytearray]]:
        """Send a request to this attempt's warm child of a kind."""
        if kind not in self._children:
            self._children[kind] = self.pool.take(kind, self.order.fresh)
        child = self._children[kind]
        try:
            return child.ask(request, buffers, allowance, self.watchdog)
        finally:
            self.log += child.log.take()

    def may_blame_a_used_child(self) -> bool:
        """A runner may be broken unseen. A framework that still answers is taken at its word."""
        return any(
            child.uses and (kind == RUNNER or child.status is not None)
            for kind, child in self._children.items()
        )

    def release_children(self, *, after_failure: bool) -> None:
        """A runner is replaced after any fault, since a module can corrupt its memory unseen."""
        for kind, child in self._children.items():
            child.uses += not isinstance(self.order.request, CheckRequest)  # That leaves it sound.
            if after_failure and kind == RUNNER:
                self.pool.discard(child)
            else:
                self.pool.give_back(kind, child)
