"""The Ray CPUs and GPUs that our work on a node uses, held so that Ray's other users see it.

An agent itself takes none, since it outlives its tasks. CPUs follow the load a moment later, which
costs tasks no time. A GPU is held before anything is sent to it.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import ray

from ireefleet.executors.events import ResourcesOffered
from ireefleet_jobs.devices.inventory import Node

_KEPT_TICKS = 5
_KEPT_SECONDS = 6.0
"""For a GPU: a little longer than its idle runners live."""
_ASK_AGAIN_AFTER = 10.0
_GRANT_PATIENCE = 20.0


@dataclass
class _HeldGpu:
    holder: Any
    used_at: float = field(default_factory=time.monotonic)


class RayReservations:
    def __init__(self, ray_node: Mapping[str, Any], node: Node) -> None:
        self._node, self._id = node, ray_node["NodeID"]
        self._selector = {"ray.io/node-id": self._id}
        self._slots = min(node.slots, int(ray_node["Resources"].get("CPU", 0)))
        self._indices = {d.id: d.facts["index"] for d in node.devices if "index" in d.facts}
        """Ray's name for the GPU behind each device."""
        if not ray_node["Resources"].get("GPU"):
            self._indices = {}
        self._loads = deque[int](maxlen=_KEPT_TICKS)
        self._cpus: list[tuple[Any, int]] = []
        self._gpus: dict[str, _HeldGpu] = {}
        self._refused_at: dict[str, float] = {}
        self._is_released = False
        self._lock, self._gpu_lock = threading.Lock(), threading.Lock()

    def tick(
        self, busy_devices: Collection[str | None], available: Mapping[str, float]
    ) -> ResourcesOffered:
        """Hold as much as the latest seconds needed, and say what the scheduler may use."""
        for device_id in busy_devices:
            self.holds(device_id)
        self._give_back_gpus(idle_for=_KEPT_SECONDS)
        slots = self._hold_cpus(len(busy_devices), int(available.get("CPU", 0)))
        taken = (
            device_id
            for device_id, index in self._indices.items()
            if index not in self._gpus and (available.get("GPU", 0) < 1 or self._is_refused(index))
        )
        return ResourcesOffered(self._node.name, slots, frozenset(taken))

    def holds(self, device_id: str | None) -> bool:
        """Whether work may go to this device at once. Asking keeps a GPU held a while longer."""
        if (index := self._indices.get(device_id or "")) is None:
            return True
        with self._gpu_lock:
            if held := self._gpus.get(index):
                held.used_at = time.monotonic()
        return held is not None

    def acquire(self, device_id: str | None) -> bool:
        """Ray chooses which GPU it grants, so this may take several, and seconds. Those that
        were not asked for go back if no work comes for them."""
        while not self.holds(device_id):
            index = self._indices[device_id or ""]
            if self._is_refused(index):
                return False
            if not self._take_a_gpu():
                self._refused_at[index] = time.monotonic()
        return True

    def release(self) -> None:
        self._is_released = True
        self._loads.clear()
        self._hold_cpus(0, 0)
        self._give_back_gpus(idle_for=-math.inf)

    def _is_refused(self, index: str) -> bool:
        return time.monotonic() - self._refused_at.get(index, -math.inf) < _ASK_AGAIN_AFTER

    def _hold_cpus(self, load: int, free: int) -> int:
        """Reserve CPUs for this load, and give the slots that Ray's other users leave."""
        with self._lock:
            self._loads.append(load)
            wanted = min(self._slots, max(self._loads))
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
            return slots

    @property
    def _held(self) -> int:
        return sum(count for _, count in self._cpus)

    @staticmethod
    def _is_granted(group: Any) -> bool:
        return bool(ray.util.placement_group_table(group)["state"] == "CREATED")

    def _give_back_gpus(self, idle_for: float) -> None:
        with self._gpu_lock:
            since = time.monotonic() - idle_for
            idle = [index for index, held in self._gpus.items() if held.used_at < since]
            holders = [self._gpus.pop(index).holder for index in idle]
        for holder in holders:
            ray.kill(holder)

    def _take_a_gpu(self) -> bool:
        """Ray would queue an actor that does not fit, so this first looks whether one does."""

        class Holder:  # Defined here so that it travels by value, and imports nothing of ours.
            def index(self) -> str:
                return str(ray.get_gpu_ids()[0])

        free = ray._private.state.available_resources_per_node().get(self._id, {})
        if free.get("GPU", 0) < 1:
            return False
        options = {"num_cpus": 0, "num_gpus": 1, "label_selector": self._selector}
        holder = ray.remote(Holder).options(**options).remote()
        with suppress(ray.exceptions.RayError):
            index = ray.get(holder.index.remote(), timeout=_GRANT_PATIENCE)
            with self._gpu_lock:
                if not self._is_released:
                    # Or a slow search would give back the first ones, and be granted them again.
                    for held in self._gpus.values():
                        held.used_at = time.monotonic()
                    self._gpus[index] = _HeldGpu(holder)
                    return True
        ray.kill(holder)
        return False
