"""Large artifacts to and from one agent, in chunks, so that no process holds one whole."""

import logging
import os
import threading
from collections.abc import Iterator
from itertools import chain, pairwise
from weakref import WeakValueDictionary

from ireefleet.executors.handles import AgentHandle
from ireefleet.store.artifacts import CHUNK, Artifacts, StagedArtifact
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.value import Digest

log = logging.getLogger(__name__)

_AT_ONCE = threading.BoundedSemaphore(6)
"""Over all nodes. It is what bounds the scheduler's memory."""


class TransferError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Transfers:
    def __init__(self, agent: AgentHandle, artifacts: Artifacts, node: str) -> None:
        self._agent, self._artifacts, self._node = agent, artifacts, node
        self._lock = threading.Lock()
        self._turns = WeakValueDictionary[Digest, threading.Semaphore]()

    def send(self, digest: Digest) -> None:
        """Orders that lack the same artifact take turns, so that only the first sends it."""
        with self._lock:
            turn = self._turns.setdefault(digest, threading.Semaphore())
        with turn:
            if self._agent.call("has", digest):
                return
            with _AT_ONCE:
                transfer, size = os.urandom(8).hex(), 0
                for chunk, following in pairwise(chain(self._artifacts.chunks(digest), [None])):
                    assert chunk is not None
                    last = digest if following is None else None
                    if failure := self._agent.call("receive", transfer, chunk, last):
                        raise TransferError(Failure.model_validate_json(failure))
                    size += len(chunk)
        log.info("artifact sent", extra={"node": self._node, "digest": digest, "size": size})

    def fetch(self, digest: Digest, size: int) -> StagedArtifact:
        def chunks() -> Iterator[bytes]:
            for offset in range(0, size, CHUNK):
                yield self._agent.call("read", digest, offset, CHUNK)

        with _AT_ONCE:
            if (staged := self._artifacts.stage(chunks())).digest != digest:
                message = f"An artifact was damaged on its way from {self._node}."
                raise TransferError(Failure.of(Fault.NODE_ERROR, message))
        return staged
