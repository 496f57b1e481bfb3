"""The calls that a scheduler makes on a node, however they travel."""

import pickle
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ireefleet_jobs.base.value import Digest
from ireefleet_workers.node.order_queue import OrderQueue
from ireefleet_workers.node.worker import Worker


class Endpoint:
    """It answers in plain lists, text and bytes, since the scheduler unpickles nothing."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._queue = worker, OrderQueue(worker)
        threading.Thread(target=worker.pool.keep_discarding_idle, daemon=True).start()

    def describe(self) -> list[Any]:
        return [self._worker.node.model_dump_json(), self._worker.blobs.digests()]

    def take(self, orders: bytes, small: Mapping[Digest, bytes], aborts: Sequence[str]) -> None:
        """Orders come pickled, since Ray's own pickler takes three times as long."""
        self._queue.take(pickle.loads(orders), small)
        self._queue.abort(aborts)

    def collect(self, patience: float) -> list[Any]:
        """With the time on the clock that the replies' spans are in."""
        return [self._queue.collect(patience), time.monotonic()]

    def has(self, digest: Digest) -> bool:
        return self._worker.blobs.has(digest)

    def receive(self, transfer: str, chunk: bytes, digest: Digest | None) -> str | None:
        """Gives the JSON of a failure, if there is one."""
        try:
            self._worker.receive(transfer, chunk, digest)
        except OSError as error:
            return self._worker.failure_of(error).model_dump_json()
        return None

    def read(self, digest: Digest, offset: int, size: int) -> bytes:
        return self._worker.read(digest, offset, size)

    def drop(self, order_id: str) -> None:
        self._queue.drop(order_id)
