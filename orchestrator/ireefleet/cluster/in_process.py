"""One node, in the scheduler's own process. A bundle runs so, on a machine that has no Ray."""

import threading
from collections.abc import Callable
from typing import Any

from ireefleet.cluster.events import Event, NodeJoined, NodeLeft, Surveyed
from ireefleet.cluster.executor import Executor
from ireefleet.cluster.link import Link
from ireefleet.store.artifacts import Artifacts
from ireefleet_workers.endpoint import Endpoint


class _DirectHandle:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return getattr(self._endpoint, method)(*arguments)

    def tell(self, method: str, *arguments: object) -> None:
        self.call(method, *arguments)

    def kill(self) -> None:
        """It ends with the process."""


class InProcessExecutor(Executor):
    def __init__(
        self, endpoint: Endpoint, artifacts: Artifacts, emit: Callable[[Event], None]
    ) -> None:
        super().__init__()
        link = Link(lambda: _DirectHandle(endpoint), artifacts, emit)
        self.links[link.node.name] = link
        emit(NodeJoined(link.node))
        emit(Surveyed())
        threading.Thread(
            target=lambda: emit(NodeLeft(link.node.name, link.serve())), daemon=True
        ).start()
