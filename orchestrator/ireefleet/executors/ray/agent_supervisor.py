"""Keeps an agent on one Ray node for as long as that node lives, or says why it cannot."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any
from urllib.parse import quote

import ray

from ireefleet.executors.events import NodeJoined, NodeLeft, NodesProbed
from ireefleet.executors.executor import ExecutorSettings, SchedulerAccess
from ireefleet.executors.link import AgentError, AgentLostError, NodeLink, reason_of
from ireefleet.executors.ray.autoscaling import is_head
from ireefleet.executors.ray.node import RUNS_TASKS
from ireefleet.executors.ray.reservations import RayReservations
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.devices.inventory import Node
from ireefleet_workers.base.software import own_build
from ireefleet_workers.node.ray_agent import start_agent
from ireefleet_workers.node.settings import AgentSettings

_DORMANT_AFTER, _DORMANT_AFTER_IF_AUTOSCALED = 300.0, 15.0
"""To Ray's autoscaler, a node with an agent is not idle. Its own idle time comes on top."""


@dataclass
class SupervisorContext:
    """What the supervisors of one executor share."""

    settings: ExecutorSettings
    scheduler: SchedulerAccess
    links: dict[str, NodeLink]
    names: dict[str, "AgentSupervisor"] = field(default_factory=dict)

    @property
    def is_private(self) -> bool:
        return self.settings.cluster is None


class AgentSupervisor:
    def __init__(self, ray_node: Mapping[str, Any], context: SupervisorContext) -> None:
        self.ray_node, self._context = ray_node, context
        self._is_autoscaled = False
        self._gone = threading.Event()
        self._listed_as, self._has_served = "", False
        self.link: NodeLink | None = None
        self.reservations: RayReservations | None = None
        self.is_settled = False
        """It has joined, or is known to be unusable."""
        self.fault = ""
        threading.Thread(target=self._keep, daemon=True).start()

    def node_died(self) -> None:
        self._gone.set()
        if link := self.link:
            link.break_off("Ray lost touch with it")

    def _keep(self) -> None:
        pause, failures = 0.0, 0
        while not self._gone.wait(pause):
            name, pause = self.ray_node["NodeManagerHostname"], 0.0
            try:
                name, fault = (name, "") if self._context.is_private else self._greet()
                if not fault and self._context.names.setdefault(name, self) is not self:
                    fault = f"Another node is called {name}. Give this one a --name."
                if not fault and self._context.scheduler.still_leads():
                    self._serve(name)
                    failures = 0
                    continue
            except UnavailableError:  # The store's: a node's errors come as text.
                pause = 1
                continue
            except Exception as error:
                fault = f"Its agent does not start: {reason_of(error)}."
            failures += self._context.names.get(name, self) is self
            pause = min(2.0 ** min(max(failures - 1, 1), 5), 30)
            # An agent does not start on a node that is dying either, which Ray soon tells.
            if fault and fault != self.fault and not self._gone.wait(2 * self._has_served):
                self._list_as_unusable(name, fault)
        self._unlist("Ray lost touch with it")
        for name in [name for name, holder in self._context.names.items() if holder is self]:
            del self._context.names[name]

    def _serve(self, name: str) -> None:
        context, ray_node = self._context, self.ray_node
        settings = self._settings(name)
        link = NodeLink(
            lambda: RayHandle(ray_node["NodeID"], settings),
            context.scheduler.artifacts,
            context.scheduler.emit,
        )
        labels = {k: v for k, v in ray_node["Labels"].items() if k not in _OWN_LABELS}
        node = link.node.replace(labels=labels)
        if not context.is_private:
            self.reservations = link.reservations = RayReservations(ray_node, node)
            link.dormant_after = (
                _DORMANT_AFTER_IF_AUTOSCALED if self._is_autoscaled else _DORMANT_AFTER
            )
        self._unlist("it has become usable")
        self.link = context.links[node.name] = link
        context.scheduler.emit(NodeJoined(node))
        if context.is_private:
            context.scheduler.emit(NodesProbed())
        self.is_settled, self.fault, self._listed_as = True, "", node.name
        if self._gone.is_set():
            self.node_died()
        reason = link.serve()
        self._has_served = True
        self.link, self.is_settled = None, False
        del context.links[node.name]
        if context.is_private:
            context.scheduler.emit(NodesProbed(is_whole=False))
        is_orderly = not context.is_private and self._was_stopped()
        self._unlist("it was stopped" if is_orderly else reason, is_orderly=is_orderly)
        if self.reservations:
            self.reservations.release()

    def _settings(self, name: str) -> AgentSettings:
        shared = self._context.settings.agent
        if self._context.is_private:
            return shared
        # Nodes may share a home, as on NFS.
        folder = f"{shared.folder}/node-{quote(name, safe='')}"
        slots = max(1, int(self.ray_node["Resources"]["CPU"]))
        return replace(shared, folder=folder, name=name, most_slots=slots)

    def _was_stopped(self) -> bool:
        """A raylet that is told to go reports that to the head before it ends its workers."""
        with suppress(ray.exceptions.RayError):
            this = (each for each in ray.nodes() if each["NodeID"] == self.ray_node["NodeID"])
            return any(each["DeathReason"] in _ORDERLY_DEATHS for each in this)
        return False

    def _greet(self) -> tuple[str, str]:
        """The node's name, and why it is unusable if it is."""
        name, build, variables = self._introduce(timeout=60)
        self._is_autoscaled = "RAY_CLOUD_INSTANCE_ID" in variables
        if "IREEFLEET_NODE_NAME" not in variables:
            name = self._claim_name_for(host=name)
        if is_head(self.ray_node) and self.ray_node["Labels"].get(RUNS_TASKS) != "true":
            return name, f"A head runs no tasks, unless it has the label {RUNS_TASKS}=true."
        if build != f"ireefleet {own_build()}":
            return name, f"It has {build}, and the server {own_build()}. Install the same on both."
        return name, ""

    def _claim_name_for(self, host: str) -> str:
        """Ray may run several nodes on one host, and only `ireefleet node` can be given a name.

        A holder that does not answer is most likely this node's last life, whose name it waits for.
        """
        names = self._context.names
        if own := [name for name, supervisor in list(names.items()) if supervisor is self]:
            return own[0]
        for number in count(1):
            name = f"{host}-{number}" if number > 1 else host
            holder = names.setdefault(name, self)
            if holder is self or not holder.answers():
                break
        return name

    def answers(self) -> bool:
        with suppress(AgentError):
            return bool(self._introduce(timeout=20))
        return False

    def _introduce(self, timeout: float) -> list[Any]:
        """Ask a node for its name, its ireefleet and the names of its environment's variables."""

        def introduce() -> list[Any]:  # It travels by value, so any version can run it.
            import os
            import socket
            from importlib import metadata

            try:
                from ireefleet_workers.base.software import own_build

                build = f"ireefleet {own_build()}"
            except ImportError:
                found = [each.version for each in metadata.distributions(name="ireefleet")]
                build = f"ireefleet {found[0]}" if found else "no ireefleet"
            name = os.environ.get("IREEFLEET_NODE_NAME") or socket.gethostname()
            return [name, build, list(os.environ)]

        here = {"ray.io/node-id": self.ray_node["NodeID"]}
        asking = ray.remote(introduce).options(num_cpus=0, max_retries=0, label_selector=here)
        return list(answer_of(asking.remote(), timeout))

    def _list_as_unusable(self, name: str, fault: str) -> None:
        self._unlist("it is still unusable")
        if self._context.names.setdefault(name, self) is not self:
            name = f"{name}@{self.ray_node['NodeID'][:6]}"
        unusable = Node(name=name, slots=0, memory=0, devices=(), software={}, unusable=fault)
        self._context.scheduler.emit(NodeJoined(unusable))
        self.is_settled, self.fault, self._listed_as = True, fault, name

    def _unlist(self, reason: str, *, is_orderly: bool = False) -> None:
        if self._listed_as:
            self._context.scheduler.emit(NodeLeft(self._listed_as, reason, is_orderly))
        self._listed_as = ""


_OWN_LABELS = ("ray.io/node-id", RUNS_TASKS)
_ORDERLY_DEATHS = (1, 3, 4)
"""Ray's reasons for a node's end: expected, pre-empted, and removed while idle."""


class RayHandle:
    def __init__(self, ray_node_id: str, settings: AgentSettings) -> None:
        self._actor = start_agent(ray_node_id, settings)

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return answer_of(getattr(self._actor, method).remote(*arguments), timeout)

    def tell(self, method: str, *arguments: object) -> None:
        getattr(self._actor, method).remote(*arguments)

    def kill(self) -> None:
        ray.kill(self._actor)


def answer_of(call: Any, timeout: float | None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise AgentLostError("its agent stopped answering") from None
    except ray.exceptions.RayActorError:
        raise AgentLostError("its agent died") from None
    except ray.exceptions.RayError as error:
        raise AgentError(reason_of(error)) from None
