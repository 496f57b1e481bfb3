"""What a node can do before it has a folder, a scheduler or any work."""

import time

from ireefleet_jobs.devices.inventory import Node
from ireefleet_workers.base.resources import default_threads
from ireefleet_workers.children.pool import ChildKind, ChildPool
from ireefleet_workers.children.watchdog import Watchdog
from ireefleet_workers.machine.probe import probe_node

_PROBE_HOLDS_FOR = 10.0


class WarmUp:
    def __init__(self) -> None:
        self.pool, self.watchdog = ChildPool(), Watchdog()
        self.pool.prepare(ChildKind("mlir", threads=default_threads()))
        self._node = probe_node(self.pool, self.watchdog)
        self._probed_at = time.monotonic()

    @property
    def node(self) -> Node | None:
        """As unconfined children see it. None once its scheduler has stood by for long."""
        return self._node if time.monotonic() - self._probed_at < _PROBE_HOLDS_FOR else None
