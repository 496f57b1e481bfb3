"""Keeps an agent on the node, and takes each order there and its reply back."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ireefleet.cluster.embedded import require_ray_alive, start_embedded_ray
from ireefleet.cluster.events import Event, NodeJoined, NodeLeft, Surveyed
from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.tasks import Order

if TYPE_CHECKING:
    from ireefleet.cluster.link import Link

log = logging.getLogger(__name__)


class Driver:
    """Works in threads of its own, so the scheduler answers cancellations while Ray starts."""

    def __init__(
        self,
        artifacts: Artifacts,
        emit: Callable[[Event], None],
        node_folder: Path,
        ray_folder: Path,
    ) -> None:
        self._artifacts, self._emit = artifacts, emit
        self._links: dict[str, Link] = {}
        self._couriers = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="courier")
        threading.Thread(target=self._keep, args=(node_folder, ray_folder), daemon=True).start()

    def carry_out(self, orders: Iterable[tuple[str, Order]], aborts: Iterable[str]) -> None:
        for order_id in aborts:
            for link in self._links.values():
                link.abort(order_id)
        for node, order in orders:
            link = self._links[node]
            link.expect(order.id)
            self._couriers.submit(self._deliver, link, order)

    def abort_all(self) -> None:
        for link in list(self._links.values()):
            link.abort_all()

    def _deliver(self, link: "Link", order: Order) -> None:
        self._emit(link.deliver(order, self._artifacts))

    def _keep(self, node_folder: Path, ray_folder: Path) -> None:
        try:
            start_embedded_ray(ray_folder)
            for event in self._watch(node_folder):
                self._emit(event)
        except Exception as error:
            log.exception("Ray or its agent failed: %s", str(error).strip().rpartition("\n")[2])
            os._exit(1)  # The supervisor starts another scheduler, with another Ray.

    def _watch(self, node_folder: Path) -> Iterator[Event]:
        from ireefleet.cluster.link import Link

        while True:
            link = Link.to_local_node(node_folder)
            self._links[link.node.name] = link
            yield NodeJoined(link.node)
            yield Surveyed()
            yield NodeLeft(link.node.name, link.wait_for_death(require_ray_alive))
            link.mourned.set()
            require_ray_alive()
