"""The worker as a Ray actor, one on each node."""

import threading
from pathlib import Path
from typing import Any

import ray

from ireefleet_jobs.devices import Node
from ireefleet_jobs.tasks import Order, Reply
from ireefleet_jobs.value import Digest
from ireefleet_workers.worker import Worker

SMALL = 256 << 10
"""Artifacts up to this size travel with the reply, which saves a call for each."""


class Agent(Worker):
    def describe(self) -> Node:
        return self.node

    def live(self) -> None:
        """Never returns, so the caller hears of this agent's death the moment that Ray does."""
        threading.Event().wait()

    def begin(self, order: Order) -> list[Digest] | tuple[Reply, dict[Digest, bytes]]:
        """The artifacts that the order lacks; or, if there are none, its outcome."""
        return self.admit(order) or self.finish(order.id)

    def finish(self, order_id: str) -> tuple[Reply, dict[Digest, bytes]]:
        """Run an order. It stays admitted only while large artifacts remain to be read."""
        reply = self.run(order_id)
        small = {d: self.read(d, 0, size) for d, size in reply.artifacts.items() if size <= SMALL}
        if len(small) == len(reply.artifacts):
            self.release(order_id)
        return reply, small


def start_agent(ray_node_id: str, cores: int, folder: Path) -> Any:
    """An agent on one Ray node. Ray never restarts it or retries for it: the scheduler does."""
    options = {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": ray_node_id},
        # A thread for each slot, and spare ones so that transfers and aborts never queue.
        "max_concurrency": 2 * cores + 8,
    }
    return ray.remote(Agent).options(**options).remote(folder)
