"""Measure what a module takes to load and to run, apart from the runtime around it."""

import ctypes
import os
import re
import time
from typing import Any

from ireefleet_workers.runner.wire import Header

_LIBC = ctypes.CDLL(None)
_RESET_PEAK = b"5"


class CostMeter:
    """Make it just before the module is loaded.

    On a CPU, memory is the growth of this process, since IREE's allocator does not count a call's
    temporary buffers. On another device, it is all that the device's allocator handed out. The
    module and its weights count whole: one call reads a few rows of a vocabulary, many read all.
    """

    def __init__(self, request: Header, device: Any, *, is_cpu: bool) -> None:
        weights = (each["path"] for each in request["parameters"])
        paths = {request["module"], *request.get("modules", ()), *weights}
        self._file_bytes = sum(map(os.path.getsize, paths))
        self._device = device
        self._at_start = _start_anew() if is_cpu else None
        self._allocated = self._allocated_when_loaded = self._allocated_so_far()
        self._uncounted = 0
        self._clock = time.process_time if is_cpu else time.thread_time  # A driver's threads spin.
        self._began = self._clock()
        self._load_seconds = 0.0

    def note_loaded(self) -> None:
        self._load_seconds = self._clock() - self._began
        self._allocated_when_loaded = self._allocated_so_far()

    def note_inputs(self, size: int) -> None:
        """CUDA's allocator counts only what comes from its pools, and inputs do not."""
        counted = self._allocated_so_far() - self._allocated_when_loaded
        self._uncounted = max(size - counted, 0)

    def figures(self) -> Header:
        if self._at_start is None:
            peak = self._allocated_so_far() - self._allocated + self._uncounted
        else:
            now = _memory_sizes()
            of_files = sum(now[kind] - self._at_start[kind] for kind in ("RssFile", "RssShmem"))
            peak = now["VmHWM"] - self._at_start["VmRSS"] - of_files
        peak += self._file_bytes
        return {"peak_memory": max(peak, 1), "load_ms": round(1e3 * self._load_seconds, 3)}

    def _allocated_so_far(self) -> int:
        return int(self._device.allocator.statistics.get("device_bytes_allocated", 0))


def _start_anew() -> dict[str, int] | None:
    """Give back what earlier calls freed, and forget their peak. None if the kernel will not."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:  # noqa: PTH123
            file.write(_RESET_PEAK)
    except OSError:
        return None
    return _memory_sizes()


def _memory_sizes() -> dict[str, int]:
    with open("/proc/self/status") as file:  # noqa: PTH123
        found = re.findall(r"(VmHWM|VmRSS|RssFile|RssShmem):\s*(\d+)", file.read())
    return {name: int(kibibytes) << 10 for name, kibibytes in found}
