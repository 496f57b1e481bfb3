"""What a runner can be asked."""

import re
import socket

from ireefleet_workers.runner import drivers, execute, timing, wire

_BENCHMARK = timing.BenchmarkServer()
_HANDLERS: dict[str, wire.Handler] = {
    "run": execute.run,
    "prepare": _BENCHMARK.prepare,
    "sample": _BENCHMARK.sample,
    "devices": drivers.list_devices,
}
_STATUS = re.compile(
    r"\b(CANCELLED|UNKNOWN|INVALID_ARGUMENT|DEADLINE_EXCEEDED|NOT_FOUND|ALREADY_EXISTS"
    r"|PERMISSION_DENIED|RESOURCE_EXHAUSTED|FAILED_PRECONDITION|ABORTED|OUT_OF_RANGE|UNIMPLEMENTED"
    r"|INTERNAL|UNAVAILABLE|DATA_LOSS|UNAUTHENTICATED|DEFERRED|INCOMPATIBLE)\b"
)
"""IREE's binding raises Python's own kinds of exception, each with the code of a status."""


def preload() -> None:
    """Importing this module has loaded the runtime. No device is open, so forking is safe."""


def serve(channel: socket.socket) -> None:
    wire.serve(channel, _HANDLERS, lambda error: _STATUS.search(str(error)) is not None)
