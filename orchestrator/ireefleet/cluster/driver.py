"""Joins Ray, follows its nodes as they come and go, and hands each order to its node's link."""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ireefleet.cluster.access import explain_refusal, why_unreachable
from ireefleet.cluster.events import Event, Offered, Surveyed, Unreachable
from ireefleet.cluster.executor import Executor
from ireefleet.cluster.startup import join_as_driver, require_ray_alive, start_embedded_ray
from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.errors import UnavailableError

if TYPE_CHECKING:
    from ireefleet.cluster.keeper import Commons, Keeper

log = logging.getLogger(__name__)

_LONGEST_SURVEY = 30.0


@dataclass(frozen=True)
class Venue:
    address: str | None
    """Of a cluster's head. None means a private Ray."""
    ray_folder: Path
    node_folder: str
    confine: str
    private: Sequence[str]
    """What the nodes' children must not reach."""
    ports: range | None = None
    """For the driver's own node in a cluster. None leaves them to Ray."""


class Driver(Executor):
    """Works in threads of its own, so the scheduler answers cancellations while Ray starts."""

    def __init__(
        self,
        venue: Venue,
        artifacts: Artifacts,
        emit: Callable[[Event], None],
        still_leads: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._venue, self._emit = venue, emit
        self._keepers: dict[str, Keeper] = {}
        self._offers: dict[str, tuple[object, Offered]] = {}
        threading.Thread(target=self._keep, args=(artifacts, still_leads), daemon=True).start()

    def _keep(self, artifacts: Artifacts, still_leads: Callable[[], bool]) -> None:
        try:
            self._connect()
            from ireefleet.cluster.keeper import Commons

            self._watch(Commons(artifacts, self._emit, still_leads, self._venue, self.links))
        except Exception as error:
            said = str(error).strip().rpartition("\n")[2]
            log.error("Ray failed: %s", said, exc_info=not isinstance(error, UnavailableError))
        os._exit(1)  # The supervisor starts another scheduler, with another Ray.

    def _connect(self) -> None:
        if (address := self._venue.address) is None:
            start_embedded_ray(self._venue.ray_folder)
            return
        while reason := why_unreachable(address):
            self._emit(Unreachable(reason))
            time.sleep(1)
        try:
            join_as_driver(address, self._venue.ray_folder, self._venue.ports)
        except Exception as error:
            self._emit(Unreachable(reason := explain_refusal(address, error)))
            time.sleep(10)  # Jobs say why they wait meanwhile.
            raise UnavailableError(reason) from None

    def _watch(self, commons: "Commons") -> None:
        from ireefleet.cluster.autoscaling import PendingGroups

        pending = PendingGroups()
        self._follow_nodes(commons)
        if not commons.is_private:
            deadline = time.monotonic() + _LONGEST_SURVEY
            while time.monotonic() < deadline and not all(
                k.is_settled for k in self._keepers.values()
            ):
                time.sleep(0.05)
            self._emit(Surveyed())
        while True:
            if not commons.is_private:
                self._share_with_ray()
                known = [keeper.ray_node for keeper in self._keepers.values() if keeper.is_settled]
                pending.tick(self.demand, known)
            elif fault := next(iter(self._keepers.values())).fault:
                raise UnavailableError(fault)
            time.sleep(1)
            require_ray_alive("raylet", *["gcs_server"] * commons.is_private)
            if not commons.is_private:
                self._follow_nodes(commons)

    def _follow_nodes(self, commons: "Commons") -> None:
        import ray

        from ireefleet.cluster.keeper import Keeper

        alive = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        for node_id in self._keepers.keys() - alive.keys():
            self._keepers.pop(node_id).node_died()
            self._offers.pop(node_id, None)
        for node_id in alive.keys() - self._keepers.keys():
            self._keepers[node_id] = Keeper(alive[node_id], commons)

    def _share_with_ray(self) -> None:
        from ray._private.state import available_resources_per_node

        available: dict[str, Any] = available_resources_per_node()
        for node_id, keeper in self._keepers.items():
            if (link := keeper.link) and link.holdings:
                offer = link.holdings.tick(link.busy_devices, available.get(node_id, {}))
                if self._offers.get(node_id) != (link, offer):
                    self._offers[node_id] = (link, offer)
                    self._emit(offer)
