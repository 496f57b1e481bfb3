"""The Ray CPUs and GPUs that our work on a node uses, held so that Ray's other users see it.

An agent itself takes none, since it outlives its tasks. CPUs follow the load a moment later, which
costs tasks no time. A GPU is held before anything is sent to it.
"""

import threading
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import ray

from ireefleet.cluster.events import Offered
from ireefleet_jobs.devices import Node

_KEPT_TICKS = 5
_ASK_AGAIN_AFTER = 10.0


class Holdings:
    def __init__(self, ray_node: Mapping[str, Any], node: Node) -> None:
        self._node, self._selector = node, {"ray.io/node-id": ray_node["NodeID"]}
        self._slots = min(node.slots, int(ray_node["Resources"].get("CPU", 0)))
        self._indices = {d.id: d.facts["index"] for d in node.devices if "index" in d.facts}
        if not ray_node["Resources"].get("GPU"):
            self._indices = {}
        self._loads = deque[int](maxlen=_KEPT_TICKS)
        self._cpus: list[tuple[Any, int]] = []
        self._gpus: dict[str, Any] = {}
        self._refused_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def tick(self, load: int, available: Mapping[str, float]) -> Offered:
        """Hold as much as the latest seconds needed, and say what the scheduler may use."""
        with self._lock:
            self._loads.append(load)
            wanted, free = min(self._slots, max(self._loads)), int(available.get("CPU", 0))
            while self._cpus and not self._is_granted(self._cpus[-1][0]):
                ray.util.remove_placement_group(self._cpus.pop()[0])
            slots = min(self._slots, self._held + free)
            while self._cpus and self._held - self._cpus[-1][1] >= wanted:
                ray.util.remove_placement_group(self._cpus.pop()[0])
            if (more := min(wanted - self._held, free)) > 0:
                group = ray.util.placement_group(
                    [{"CPU": more}], bundle_label_selector=[self._selector]
                )
                self._cpus.append((group, more))
            while self._gpus and not any(self._loads):
                ray.kill(self._gpus.popitem()[1])
            since = time.monotonic() - _ASK_AGAIN_AFTER
            taken = (d for d, i in self._indices.items() if self._refused_at.get(i, since) > since)
            return Offered(self._node.name, slots, frozenset(taken))

    def admit(self, device_id: str | None) -> bool:
        """Whether work may go to this device. Ray chooses the GPU, so it may take several asks."""
        if (index := self._indices.get(device_id or "")) is None:
            return True
        others = []
        while index not in self._gpus and (granted := self._take_a_gpu()):
            if granted[0] == index:
                self._gpus[index] = granted[1]
            else:
                others.append(granted[1])
        for holder in others:
            ray.kill(holder)
        with self._lock:
            self._loads.append(1)
            if index not in self._gpus:
                self._refused_at[index] = time.monotonic()
            return index in self._gpus

    def release(self) -> None:
        self._loads.clear()
        self.tick(0, {})

    @property
    def _held(self) -> int:
        return sum(count for _, count in self._cpus)

    @staticmethod
    def _is_granted(group: Any) -> bool:
        return bool(ray.util.placement_group_table(group)["state"] == "CREATED")

    def _take_a_gpu(self) -> tuple[str, Any] | None:
        class Holder:  # Defined here so that it travels by value, and imports nothing of ours.
            def index(self) -> str:
                return str(ray.get_gpu_ids()[0])

        options = {"num_cpus": 0, "num_gpus": 1, "label_selector": self._selector}
        holder = ray.remote(Holder).options(**options).remote()
        with suppress(ray.exceptions.RayError):
            return ray.get(holder.index.remote(), timeout=5), holder
        ray.kill(holder)
        return None
