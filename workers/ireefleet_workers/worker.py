"""One node's work, with no word of Ray: take orders, run their steps, hold the artifacts."""

import errno
import os
import resource
import shutil
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ireefleet_jobs.answers import Answer
from ireefleet_jobs.orders import Order, Reply
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import (
    BenchmarkRequest,
    CheckRequest,
    CompareRequest,
    CompileRequest,
    ImportRequest,
    InstallRequest,
    LowerRequest,
    ReferenceRequest,
    ReproduceRequest,
    Request,
    VerifyRequest,
)
from ireefleet_jobs.value import Digest
from ireefleet_workers.blobs import BlobCache, lack_of_room
from ireefleet_workers.children.warm import Pool
from ireefleet_workers.children.watchdog import TaskFailedError, Watchdog, failed
from ireefleet_workers.locks import holding_for
from ireefleet_workers.probe import probe_node
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.benchmark import benchmark
from ireefleet_workers.steps.check import check_device
from ireefleet_workers.steps.compare import compare_runs
from ireefleet_workers.steps.compile import compile_module, lower_source, reproduce_crash
from ireefleet_workers.steps.importing import import_model
from ireefleet_workers.steps.reference import compute_reference
from ireefleet_workers.steps.verify import verify

CACHE_CAPACITY = 20 << 30


def _install(request: InstallRequest, attempt: Attempt) -> Answer:
    attempt.command = f"install IREE {attempt.toolchain.version}"
    return Answer()


_STEPS: dict[type[Request], Callable[[Any, Attempt], Answer]] = {
    InstallRequest: _install,
    ImportRequest: import_model,
    ReferenceRequest: compute_reference,
    LowerRequest: lower_source,
    CompileRequest: compile_module,
    ReproduceRequest: reproduce_crash,
    VerifyRequest: verify,
    CompareRequest: compare_runs,
    BenchmarkRequest: benchmark,
    CheckRequest: check_device,
}


class Worker:
    """An order is admitted, given the artifacts it lacks, run, read from, and released."""

    def __init__(self, folder: Path) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are routine here.
        self._scratch = folder / "scratch"
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.blobs = BlobCache(folder / "blobs", CACHE_CAPACITY)
        self._pool, self._watchdog = Pool(), Watchdog()
        self.node = probe_node(self._pool, self._watchdog)

    def admit(self, order: Order) -> Attempt:
        return Attempt(
            order=order,
            device=next((d for d in self.node.devices if d.id == order.device_id), None),
            scratch=self._scratch / order.id,
            blobs=self.blobs,
            pool=self._pool,
            watchdog=self._watchdog,
            aborted=threading.Event(),
        )

    def receive(self, transfer: str, chunk: bytes, digest: Digest | None) -> None:
        """Take the next chunk of an artifact. The last one comes with the digest."""
        path = self.blobs.staging_path(transfer)
        try:
            with path.open("ab") as file:
                file.write(chunk)
        except OSError:
            path.unlink(missing_ok=True)
            raise
        if digest:
            self.blobs.unpin([received := self.blobs.adopt(path)])
            if received != digest:
                raise OSError(f"{digest} was damaged on its way to {self.node.name}")

    def read(self, digest: Digest, offset: int, size: int) -> bytes:
        with self.blobs.open(digest) as file:
            file.seek(offset)
            return file.read(size)

    def run(self, attempt: Attempt) -> Reply:
        start, answer = time.monotonic(), self._answer(attempt)
        if answer.failure and (lack := self._lack_of_room(answer.failure)):
            outage = Failure(outcome=Outcome.LOST, message=lack, is_full=True)
            answer = attempt.order.request.answer_type(failure=outage)
        if (failure := answer.failure) and attempt.may_blame_a_used_child():
            answer = answer.replace(failure=failure.replace(in_used_child=True))
        attempt.release_children(after_failure=failure is not None)
        if attempt.scratch.exists():
            shutil.rmtree(attempt.scratch, ignore_errors=True)
        return Reply(
            answer=answer,
            command=attempt.command,
            log=attempt.log,
            artifacts=attempt.made,
            span=(start, time.monotonic()),
        )

    def _lack_of_room(self, failure: Failure) -> str:
        """On a full disk tools fail in all manner of ways, none of which is the program's fault."""
        # Not by the message alone, or one program that printed it could pause the whole fleet.
        is_ours = failure.from_outside and os.strerror(errno.ENOSPC) in failure.message
        if is_ours:
            return f"The disk of {self._scratch.parent} is too full for a task. Free some space."
        return lack_of_room(self._scratch.parent) or lack_of_room(Path(tempfile.gettempdir()))

    @staticmethod
    def _answer(attempt: Attempt) -> Answer:
        request = attempt.order.request
        physical = attempt.device.physical if attempt.device else "cpu"
        try:
            if attempt.aborted.is_set():
                raise failed(Outcome.CANCELLED, "It was cancelled.")
            with holding_for(physical, attempt.order.alone, attempt.aborted):
                return _STEPS[type(request)](request, attempt)
        except TaskFailedError as error:
            failure = error.failure
        except (OSError, MemoryError) as error:
            message = f"The node could not do its part: {error}. Check its disk and memory."
            failure = Failure(outcome=Outcome.LOST, message=message, from_outside=True)
        except Exception as error:
            attempt.log += traceback.format_exc()
            message = f"ireefleet itself failed: {error!r}. Please report that, with the log."
            failure = Failure(outcome=Outcome.ERROR, message=message)
        return request.answer_type(failure=failure)
