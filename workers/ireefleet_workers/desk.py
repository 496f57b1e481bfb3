"""A node's queue of orders and its news of them, so that both can travel in batches."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from ireefleet_jobs.orders import Order, Reply
from ireefleet_jobs.tasks import CheckRequest
from ireefleet_jobs.value import Digest
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.worker import Worker

SMALL = 256 << 10
"""Artifacts up to this size travel with orders and replies, which saves a call for each."""
_LONGEST_WAIT = 1.0
_BUSY, _GATHERING_PER_ORDER = 6, 0.001


@dataclass(frozen=True)
class Lacking:
    """The order waits for these artifacts. Send them, and then the order again."""

    order_id: str
    digests: list[Digest]


@dataclass(frozen=True)
class Finished:
    """An order whose artifacts are not all in `small` stays pinned until it is dropped."""

    order_id: str
    reply: Reply
    small: dict[Digest, bytes]


@dataclass(frozen=True)
class Unstarted:
    """The order was sent ahead, but the work before it proved slow. Another node may be free."""

    order_id: str


News = Lacking | Finished | Unstarted


class Desk:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._attempts: dict[str, Attempt] = {}
        self._news = SimpleQueue[News | Exception]()
        self._slots = ThreadPoolExecutor(worker.node.slots, "slot")
        self._checks = ThreadPoolExecutor(4, "check")  # These must not wait for a long compile.
        self._lock = threading.Lock()
        self._queued = deque[tuple[float, str, Future[None]]]()

    def take(self, orders: Iterable[Order], small: Mapping[Digest, bytes]) -> None:
        for digest, data in small.items():
            with suppress(OSError):  # Its order will report it as lacking, and fail properly then.
                self._worker.receive("", data, digest)
        for order in orders:
            with self._lock:
                if order.id not in self._attempts:
                    self._attempts[order.id] = self._worker.admit(order)
            threads = self._checks if isinstance(order.request, CheckRequest) else self._slots
            future = threads.submit(self._serve, self._attempts[order.id])
            self._queued.append((time.monotonic(), order.id, future))

    def abort(self, order_ids: Iterable[str]) -> None:
        for order_id in order_ids:
            if attempt := self._attempts.get(order_id):
                attempt.aborted.set()

    def drop(self, order_id: str) -> None:
        if attempt := self._attempts.pop(order_id, None):
            self._worker.blobs.unpin(attempt.held)

    def collect(self, patience: float) -> list[News]:
        """All the news there is, once there is some."""
        while self._queued and time.monotonic() - self._queued[0][0] > _LONGEST_WAIT:
            _, order_id, future = self._queued.popleft()
            if future.cancel():
                self.drop(order_id)
                self._news.put(Unstarted(order_id))
        try:
            waiting = [self._news.get(timeout=patience)]
        except Empty:
            return []
        if (queued := len(self._attempts) // self._worker.node.slots) > _BUSY:
            # The slots have work meanwhile, and one answer and one commit then serve more of it.
            time.sleep(min(queued * _GATHERING_PER_ORDER, 0.1))
        waiting += (self._news.get() for _ in range(self._news.qsize()))
        for each in waiting:
            if isinstance(each, Exception):  # The scheduler replaces this agent, and tries again.
                raise each
        return [each for each in waiting if not isinstance(each, Exception)]

    def _serve(self, attempt: Attempt) -> None:
        try:
            self._news.put(self._news_of(attempt))
        except Exception as error:
            self._news.put(error)

    def _news_of(self, attempt: Attempt) -> News:
        order = attempt.order
        lacking = [digest for digest in sorted(order.request.inputs()) if not attempt.hold(digest)]
        if lacking and not attempt.aborted.is_set():
            return Lacking(order.id, lacking)
        reply = self._worker.run(attempt)
        small = {d: self._worker.read(d, 0, n) for d, n in reply.artifacts.items() if n <= SMALL}
        if len(small) == len(reply.artifacts):
            self.drop(order.id)
        return Finished(order.id, reply, small)
