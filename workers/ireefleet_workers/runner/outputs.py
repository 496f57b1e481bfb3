"""Bring outputs back from a device, and leave no copy of them there."""

from contextlib import suppress
from typing import Any

import numpy as np
from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.wire import Buffer, Header, RefusedError

# Without HOST_CACHED, CUDA and HIP give write-combined memory, which the host reads very slowly.
_STAGING_MEMORY = (
    int(rt.MemoryType.HOST_LOCAL)
    | int(rt.MemoryType.DEVICE_VISIBLE)
    | int(rt.MemoryType.HOST_CACHED)
)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED)


class OutputReader:
    """Through staging buffers, the one way that works on every GPU, lavapipe included."""

    def __init__(self, device: Any, *, is_cpu: bool) -> None:
        self._is_cpu, self._read_in_place = is_cpu, list[Any]()
        self.data: list[Buffer] = []
        self._device, self._copies = device, list[tuple[Any, Any]]()

    def read(self, value: Any) -> Header:
        """Describe a result. A tensor's bytes go to `data`."""
        if isinstance(value, int | float):
            return {"number": value}
        if not isinstance(value, rt.VmRef) or not value.isinstance(rt.HalBufferView):
            raise RefusedError(
                "the function returns something that is neither a tensor nor a number"
            )
        view = value.deref(rt.HalBufferView)
        size = view.byte_length
        self.data.append(self._bytes_of(view.get_buffer(), size) if size else b"")
        return {"shape": list(view.shape), "element": int(view.element_type)}

    def erase(self) -> None:
        """An open device hands the same memory to the next module. One that fails to write its
        output would otherwise pass, on the answer that another build of it has just given.

        Only after the last call, since an output may be one of the module's variables.
        """
        for buffer in self._read_in_place:
            with suppress(RuntimeError, ValueError):  # A constant is read-only, and is not reused.
                buffer.fill_zero(0, buffer.byte_length())
        for buffer, staging in self._copies:
            staging.fill_zero(0, size := buffer.byte_length())
            with suppress(RuntimeError, ValueError):
                if _can_be_mapped(buffer):
                    buffer.fill_zero(0, size)
                else:
                    self._copy(staging, buffer)

    def _bytes_of(self, buffer: Any, size: int) -> bytes:
        if self._is_cpu and _can_be_mapped(buffer):
            self._read_in_place.append(buffer)
            return _mapped_bytes(buffer, size)
        staging = self._device.allocator.allocate_buffer(
            _STAGING_MEMORY, _STAGING_USAGE, buffer.byte_length()
        )
        self._copy(buffer, staging)
        self._copies.append((buffer, staging))
        return _mapped_bytes(staging, size)

    def _copy(self, source: Any, target: Any) -> None:
        semaphore = self._device.create_semaphore(0)
        copied = rt.HalFence.create_at(semaphore, 1)
        self._device.queue_copy(source, target, rt.HalFence.create_at(semaphore, 0), copied)
        copied.wait()


def _can_be_mapped(buffer: Any) -> bool:
    return bool(buffer.allowed_usage() & int(rt.BufferUsage.MAPPING_SCOPED))


def _mapped_bytes(buffer: Any, size: int) -> bytes:
    return bytes(buffer.map().asarray([size], np.dtype(np.uint8)))
