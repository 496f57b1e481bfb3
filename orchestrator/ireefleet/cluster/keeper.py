"""Keeps an agent on one Ray node for as long as that node lives, or says why it cannot."""

import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from urllib.parse import quote

import ray

from ireefleet.cluster.autoscaling import is_head
from ireefleet.cluster.driver import Venue
from ireefleet.cluster.events import Event, NodeJoined, NodeLeft, Surveyed
from ireefleet.cluster.handles import AgentError, reason_of
from ireefleet.cluster.holdings import Holdings
from ireefleet.cluster.link import Link
from ireefleet.cluster.node import RUNS_TASKS
from ireefleet.cluster.ray_handle import RayHandle, answer_of
from ireefleet.store.artifacts import Artifacts
from ireefleet_jobs.devices import Node
from ireefleet_jobs.errors import UnavailableError
from ireefleet_workers.agent import AgentSettings
from ireefleet_workers.software import own_build

_DORMANT_AFTER, _DORMANT_AFTER_IF_AUTOSCALED = 300.0, 15.0
"""To Ray's autoscaler, a node with an agent is not idle. Its own idle time comes on top."""


@dataclass
class Commons:
    """What the keepers of one driver share."""

    artifacts: Artifacts
    emit: Callable[[Event], None]
    still_leads: Callable[[], bool]
    venue: Venue
    links: dict[str, Link]
    names: dict[str, "Keeper"] = field(default_factory=dict)

    @property
    def is_private(self) -> bool:
        return self.venue.address is None


class Keeper:
    def __init__(self, ray_node: Mapping[str, Any], commons: Commons) -> None:
        self.ray_node, self._commons = ray_node, commons
        self._is_autoscaled = False
        self._gone = threading.Event()
        self._listed_as, self._has_served = "", False
        self.link: Link | None = None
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
                name, fault = (name, "") if self._commons.is_private else self._greet()
                if not fault and self._commons.names.setdefault(name, self) is not self:
                    fault = f"Another node is called {name}. Give this one a --name."
                if not fault and self._commons.still_leads():
                    self._serve(name)
                    failures = 0
                    continue
            except UnavailableError:  # The store's: a node's errors come as text.
                pause = 1
                continue
            except Exception as error:
                fault = f"Its agent does not start: {reason_of(error)}."
            failures += self._commons.names.get(name, self) is self
            pause = min(2.0 ** min(max(failures - 1, 1), 5), 30)
            # An agent does not start on a node that is dying either, which Ray soon tells.
            if fault and fault != self.fault and not self._gone.wait(2 * self._has_served):
                self._list_as_unusable(name, fault)
        self._unlist("Ray lost touch with it")
        for name in [name for name, keeper in self._commons.names.items() if keeper is self]:
            del self._commons.names[name]

    def _serve(self, name: str) -> None:
        commons, ray_node = self._commons, self.ray_node
        settings = self._settings(name)
        link = Link(
            lambda: RayHandle(ray_node["NodeID"], settings), commons.artifacts, commons.emit
        )
        labels = {k: v for k, v in ray_node["Labels"].items() if k not in _OWN_LABELS}
        node = link.node.replace(labels=labels)
        if not commons.is_private:
            link.holdings = Holdings(ray_node, node)
            link.dormant_after = (
                _DORMANT_AFTER_IF_AUTOSCALED if self._is_autoscaled else _DORMANT_AFTER
            )
        self._unlist("it has become usable")
        self.link = commons.links[node.name] = link
        commons.emit(NodeJoined(node))
        if commons.is_private:
            commons.emit(Surveyed())
        self.is_settled, self.fault, self._listed_as = True, "", node.name
        if self._gone.is_set():
            self.node_died()
        reason, self._has_served = link.serve(), True
        self.link, self.is_settled = None, False
        del commons.links[node.name]
        if commons.is_private:
            commons.emit(Surveyed(is_whole=False))
        is_orderly = not commons.is_private and self._was_stopped()
        self._unlist("it was stopped" if is_orderly else reason, is_orderly=is_orderly)
        if link.holdings:
            link.holdings.release()

    def _settings(self, name: str) -> AgentSettings:
        venue = self._commons.venue
        if self._commons.is_private:
            return AgentSettings(venue.node_folder, venue.confine, venue.private)
        # Nodes may share a home, as on NFS.
        folder = f"{venue.node_folder}/node-{quote(name, safe='')}"
        slots = max(1, int(self.ray_node["Resources"]["CPU"]))
        return AgentSettings(folder, venue.confine, venue.private, name, slots)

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
        names = self._commons.names
        if own := [name for name, keeper in list(names.items()) if keeper is self]:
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
        """Its name, its ireefleet, and the names of its environment's variables."""

        def introduce() -> list[Any]:  # It travels by value, so any version can run it.
            import os
            import socket
            from importlib import metadata

            try:
                from ireefleet_workers.software import own_build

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
        if self._commons.names.setdefault(name, self) is not self:
            name = f"{name}@{self.ray_node['NodeID'][:6]}"
        unusable = Node(name=name, slots=0, memory=0, devices=(), software={}, unusable=fault)
        self._commons.emit(NodeJoined(unusable))
        self.is_settled, self.fault, self._listed_as = True, fault, name

    def _unlist(self, reason: str, *, is_orderly: bool = False) -> None:
        if self._listed_as:
            self._commons.emit(NodeLeft(self._listed_as, reason, is_orderly))
        self._listed_as = ""


_OWN_LABELS = ("ray.io/node-id", RUNS_TASKS)
_ORDERLY_DEATHS = (1, 3, 4)
"""Ray's reasons for a node's end: expected, pre-empted, and removed while idle."""
