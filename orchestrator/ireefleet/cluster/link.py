"""The conversation with one agent."""

import errno
import os
import threading
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import ray

from ireefleet.cluster.events import InputDamaged, Replied
from ireefleet.store.artifacts import CHUNK, Artifacts, DamagedError, Staged
from ireefleet_jobs.devices import Node
from ireefleet_jobs.errors import UnavailableError
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.tasks import Order, Reply
from ireefleet_jobs.value import Digest
from ireefleet_workers.agent import start_agent


class Link:
    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self._on_their_way: set[str] = set()
        self.mourned = threading.Event()
        """Set once the scheduler has been told of the agent's death."""
        self.node: Node = ray.get(agent.describe.remote(), timeout=120)

    @staticmethod
    def to_local_node(folder: Path) -> "Link":
        node_id = ray.get_runtime_context().get_node_id()
        return Link(start_agent(node_id, os.cpu_count() or 1, folder))

    def wait_for_death(self, meanwhile: Callable[[], None]) -> str:
        life = self._agent.live.remote()
        while not ray.wait([life], timeout=1)[0]:
            meanwhile()
        try:
            ray.get(life)
        except ray.exceptions.RayError as error:
            ray.kill(self._agent)
            return _reason(error)
        raise AssertionError("an agent lives until it dies")

    def expect(self, order_id: str) -> None:
        """Called before `deliver` starts in its thread, so that no abort can come too early."""
        self._on_their_way.add(order_id)

    def abort(self, order_id: str) -> None:
        if order_id in self._on_their_way:
            self._agent.abort.remote(order_id)

    def abort_all(self) -> None:
        for order_id in list(self._on_their_way):
            self.abort(order_id)

    def deliver(self, order: Order, artifacts: Artifacts) -> Replied | InputDamaged:
        """Blocks until the attempt has ended, whichever way."""
        try:
            outcome = ray.get(self._agent.begin.remote(order))
            if isinstance(outcome, list):
                for digest in outcome:
                    try:
                        self._send(digest, artifacts)
                    except DamagedError:
                        self._agent.release.remote(order.id)
                        return InputDamaged(order.id, digest)
                outcome = ray.get(self._agent.finish.remote(order.id))
            reply, small = outcome
            return Replied(order.id, reply, self._collect(order, reply, small, artifacts))
        except Exception as error:
            self._agent.release.remote(order.id)
            answer = order.request.answer_type(failure=self._failure(error))
            return Replied(order.id, Reply(answer=answer), [])
        finally:
            self._on_their_way.discard(order.id)

    def _failure(self, error: Exception) -> Failure:
        cause = getattr(error, "cause", error)
        if isinstance(error, UnavailableError):
            return Failure(outcome=Outcome.LOST, message=str(error), is_outage=True)
        if isinstance(cause, OSError) and cause.errno == errno.ENOSPC:
            message = f"The disk of node {self.node.name} is full. Free some space."
            return Failure(outcome=Outcome.LOST, message=message, is_outage=True)
        if isinstance(error, ray.exceptions.RayActorError):
            self.mourned.wait(10)  # Or the task would use up its attempts on the same dead agent.
        message = f"Node {self.node.name} was lost under it: {_reason(error)}. Check that node."
        return Failure(outcome=Outcome.LOST, message=message, from_outside=True)

    def _send(self, digest: Digest, artifacts: Artifacts) -> None:
        transfer = os.urandom(8).hex()
        for chunk, following in pairwise(chain(artifacts.chunks(digest), [None])):
            ray.get(
                self._agent.receive.remote(transfer, chunk, digest if following is None else None)
            )

    def _collect(
        self, order: Order, reply: Reply, small: dict[Digest, bytes], artifacts: Artifacts
    ) -> list[Staged]:
        made = [
            artifacts.stage([small[digest]] if digest in small else self._fetch(digest, size))
            for digest, size in reply.artifacts.items()
        ]
        if len(small) < len(made):
            self._agent.release.remote(order.id)
        if [each.digest for each in made] != list(reply.artifacts):
            raise OSError("an artifact was damaged on its way")
        return made

    def _fetch(self, digest: Digest, size: int) -> Iterator[bytes]:
        for offset in range(0, size, CHUNK):
            yield ray.get(self._agent.read.remote(digest, offset, CHUNK))


def _reason(error: Exception) -> str:
    if isinstance(error, ray.exceptions.RayActorError):
        return "its agent died"
    return str(getattr(error, "cause", error)).strip().partition("\n")[0].rstrip(".")
