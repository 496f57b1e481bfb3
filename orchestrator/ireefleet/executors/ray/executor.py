"""Joins Ray, follows its nodes as they come and go, and hands each order to its node's link."""

import logging
import os
import threading
import time
from typing import TYPE_CHECKING, Any

from ireefleet.executors.events import ClusterUnreachable, NodesProbed, ResourcesOffered
from ireefleet.executors.executor import Executor, ExecutorSettings, SchedulerAccess
from ireefleet.executors.ray.access import explain_refusal, why_unreachable
from ireefleet.executors.ray.startup import join_as_driver, require_ray_alive, start_embedded_ray
from ireefleet_jobs.base.errors import UnavailableError

if TYPE_CHECKING:
    from ireefleet.executors.ray.agent_supervisor import AgentSupervisor, SupervisorContext

log = logging.getLogger(__name__)

_LONGEST_PROBING = 30.0


class RayExecutor(Executor):
    """Works in threads of its own, so the scheduler answers cancellations while Ray starts."""

    def __init__(self) -> None:
        super().__init__()
        self._supervisors: dict[str, AgentSupervisor] = {}
        self._offers: dict[str, tuple[object, ResourcesOffered]] = {}

    def start(self, settings: ExecutorSettings, scheduler: SchedulerAccess) -> None:
        self._settings, self._emit = settings, scheduler.emit
        threading.Thread(target=self._keep, args=(scheduler,), daemon=True).start()

    def _keep(self, scheduler: SchedulerAccess) -> None:
        try:
            self._connect()
            from ireefleet.executors.ray.agent_supervisor import SupervisorContext

            self._watch(SupervisorContext(self._settings, scheduler, self.links))
        except Exception as error:
            said = str(error).strip().rpartition("\n")[2]
            log.error("Ray failed: %s", said, exc_info=not isinstance(error, UnavailableError))
        os._exit(1)  # The supervisor starts another scheduler, with another Ray.

    def _connect(self) -> None:
        if (address := self._settings.cluster) is None:
            start_embedded_ray(self._settings.folder)
            return
        while reason := why_unreachable(address):
            self._emit(ClusterUnreachable(reason))
            time.sleep(1)
        try:
            join_as_driver(address, self._settings.folder, self._settings.ports)
        except Exception as error:
            reason = explain_refusal(address, error)
            self._emit(ClusterUnreachable(reason))
            time.sleep(10)  # Jobs say why they wait meanwhile.
            raise UnavailableError(reason) from None

    def _watch(self, context: "SupervisorContext") -> None:
        from ireefleet.executors.ray.autoscaling import AutoscalerRequests

        pending = AutoscalerRequests()
        self._follow_nodes(context)
        if not context.is_private:
            deadline = time.monotonic() + _LONGEST_PROBING
            supervisors = self._supervisors.values()
            while time.monotonic() < deadline and not all(each.is_settled for each in supervisors):
                time.sleep(0.05)
            self._emit(NodesProbed())
        while True:
            if not context.is_private:
                self._share_with_ray()
                known = [each.ray_node for each in self._supervisors.values() if each.is_settled]
                pending.tick(self.demand, known)
            elif fault := next(iter(self._supervisors.values())).fault:
                raise UnavailableError(fault)
            time.sleep(1)
            require_ray_alive(is_head=context.is_private)
            if not context.is_private:
                self._follow_nodes(context)

    def _follow_nodes(self, context: "SupervisorContext") -> None:
        import ray

        from ireefleet.executors.ray.agent_supervisor import AgentSupervisor

        alive = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")}
        for node_id in self._supervisors.keys() - alive.keys():
            self._supervisors.pop(node_id).node_died()
            self._offers.pop(node_id, None)
        for node_id in alive.keys() - self._supervisors.keys():
            self._supervisors[node_id] = AgentSupervisor(alive[node_id], context)

    def _share_with_ray(self) -> None:
        from ray._private.state import available_resources_per_node

        available: dict[str, Any] = available_resources_per_node()
        for node_id, supervisor in self._supervisors.items():
            if (link := supervisor.link) and supervisor.reservations:
                offer = supervisor.reservations.tick(link.busy_devices, available.get(node_id, {}))
                if self._offers.get(node_id) != (link, offer):
                    self._offers[node_id] = (link, offer)
                    self._emit(offer)
