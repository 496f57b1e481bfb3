"""One node's work, with no word of Ray: take orders, run their steps, hold the artifacts."""

import errno
import os
import resource
import shutil
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ireefleet_jobs.outcomes import Failure, Outcome, Step
from ireefleet_jobs.tasks import Answer, Order, Reply
from ireefleet_jobs.value import Digest
from ireefleet_workers.blobs import BlobCache, lack_of_room
from ireefleet_workers.children.warm import Pool
from ireefleet_workers.children.watchdog import TaskFailedError, Watchdog
from ireefleet_workers.locks import holding
from ireefleet_workers.probe import probe_node
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.benchmark import benchmark
from ireefleet_workers.steps.compile import compile_module
from ireefleet_workers.steps.importing import import_model
from ireefleet_workers.steps.reference import compute_reference
from ireefleet_workers.steps.verify import verify

CACHE_CAPACITY = 20 << 30

_STEPS: dict[Step, Callable[[Any, Attempt], Answer]] = {
    Step.IMPORT: import_model,
    Step.REFERENCE: compute_reference,
    Step.COMPILE: compile_module,
    Step.VERIFY: verify,
    Step.BENCHMARK: benchmark,
}


@dataclass
class _Ticket:
    """An order between `admit` and `release`."""

    order: Order
    pinned: list[Digest]


class Worker:
    """An order is admitted, given the artifacts it lacks, run, read from, and released."""

    def __init__(self, folder: Path) -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Crashes are routine here.
        self._scratch = folder / "scratch"
        shutil.rmtree(self._scratch, ignore_errors=True)
        self.blobs = BlobCache(folder / "blobs", CACHE_CAPACITY)
        self._pool, self._watchdog = Pool(), Watchdog()
        self._tickets: dict[str, _Ticket] = {}
        # Apart from the tickets, since an abort can overtake its order.
        self._aborts: dict[str, threading.Event] = {}
        self.node = probe_node(self._pool, self._watchdog)

    def admit(self, order: Order) -> list[Digest]:
        """Pin the order's inputs, and say which of them this node lacks."""
        inputs = sorted(order.request.inputs())
        self.blobs.pin(inputs)
        self._tickets[order.id] = _Ticket(order, list(inputs))
        return [digest for digest in inputs if not self.blobs.has(digest)]

    def receive(self, transfer: str, chunk: bytes, digest: Digest | None) -> None:
        """Take the next chunk of an artifact. The last one comes with the digest."""
        path = self.blobs.staging_path(transfer)
        with path.open("ab") as file:
            file.write(chunk)
        if digest:
            self.blobs.unpin([received := self.blobs.adopt(path)])
            if received != digest:
                raise OSError(f"{digest} was damaged on its way to {self.node.name}")

    def read(self, digest: Digest, offset: int, size: int) -> bytes:
        with self.blobs.open(digest) as file:
            file.seek(offset)
            return file.read(size)

    def run(self, order_id: str) -> Reply:
        ticket = self._tickets[order_id]
        order = ticket.order
        attempt = Attempt(
            order=order,
            device=next((d for d in self.node.devices if d.id == order.device_id), None),
            scratch=self._scratch / order.id,
            blobs=self.blobs,
            pool=self._pool,
            watchdog=self._watchdog,
            aborted=self._aborts.setdefault(order_id, threading.Event()),
        )
        answer = self._answer(attempt)
        if answer.failure and (lack := self._lack_of_room(answer.failure)):
            outage = Failure(outcome=Outcome.LOST, message=lack, is_outage=True)
            answer = order.request.answer_type(failure=outage)
        if (failure := answer.failure) and attempt.may_blame_a_used_child():
            answer = answer.replace(failure=failure.replace(in_used_child=True))
        attempt.release_children(after_failure=failure is not None)
        shutil.rmtree(attempt.scratch, ignore_errors=True)
        ticket.pinned += attempt.made
        return Reply(
            answer=answer, command=attempt.command, log=attempt.log, artifacts=attempt.made
        )

    def abort(self, order_id: str) -> None:
        self._aborts.setdefault(order_id, threading.Event()).set()

    def release(self, order_id: str) -> None:
        self._aborts.pop(order_id, None)
        if ticket := self._tickets.pop(order_id, None):
            self.blobs.unpin(ticket.pinned)

    def close(self) -> None:
        self._pool.close()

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
            with holding(physical, alone=request.step is Step.BENCHMARK, aborted=attempt.aborted):
                return _STEPS[request.step](request, attempt)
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
