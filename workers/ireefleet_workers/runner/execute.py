"""Load a module on a device, call it, and bring the outputs back."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

# The binding itself: `iree.runtime` adds only conveniences, and takes ten times as long to import.
from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.sampling import sample
from ireefleet_workers.runner.wire import Buffer, Header, RefusedError


def run(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    """Make each call once, in order, on one fresh instance of the module."""
    device, context, calls = _prepare(request, buffers)
    outputs: list[list[Header]] = []
    data: list[Buffer] = []
    for function, arguments in calls:
        results = rt.VmVariantList(8)
        context.invoke(function, arguments, results)
        outputs.append([_fetch(device, results.get_variant(i), data) for i in range(len(results))])
    return {"outputs": outputs}, data


def time(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    """Time the whole sequence of calls, with the inputs already on the device."""
    _, context, calls = _prepare(request, buffers)

    def call_all() -> None:
        for function, arguments in calls:
            context.invoke(function, arguments, rt.VmVariantList(8))

    return {"samples": sample(call_all, request["seconds"], request["fewest"])}, []


@cache
def _instance() -> Any:
    return rt.VmInstance()


@cache
def _device(uri: str) -> Any:
    """Open for good: opening is slow, and closing a device before its buffers crashes."""
    return rt.get_cached_hal_driver(uri.partition(":")[0]).create_device_by_uri(uri)


def _prepare(request: Header, buffers: list[bytearray]) -> tuple[Any, Any, list[tuple[Any, Any]]]:
    instance, device = _instance(), _device(request["device"])
    module = rt.VmModule.mmap(instance, request["module"])
    parameters = rt.create_io_parameters_module(instance, *_providers(request["parameters"]))
    context = rt.VmContext(instance, [parameters, rt.create_hal_module(instance, device), module])
    data = iter(buffers)
    calls = []
    for call in request["calls"]:
        if (function := module.lookup_function(call["function"])) is None:
            raise RefusedError(f"the module does not export {call['function']}")
        calls.append((function, _arguments(device, call["inputs"], data)))
    return device, context, calls


def _providers(archives: list[Header]) -> list[Any]:
    indices: dict[str, Any] = {}
    for archive in archives:
        index = indices.setdefault(archive["scope"], rt.ParameterIndex())
        index.load(archive["path"], format=archive["format"])
    return [index.create_provider(scope=scope) for scope, index in indices.items()]


def _arguments(device: Any, inputs: list[Header], data: Iterator[bytearray]) -> Any:
    arguments = rt.VmVariantList(len(inputs))
    for given in inputs:
        if "number" not in given:
            buffer = device.allocator.allocate_buffer_copy(
                memory_type=rt.MemoryType.DEVICE_LOCAL,
                allowed_usage=rt.BufferUsage.DEFAULT,
                device=device,
                buffer=np.frombuffer(next(data), np.uint8),
            )
            arguments.push_ref(rt.HalBufferView(buffer, given["shape"], given["element"]).ref)
        elif isinstance(given["number"], float):
            arguments.push_float(given["number"])
        else:
            arguments.push_int(given["number"])
    return arguments


def _fetch(device: Any, value: Any, data: list[Buffer]) -> Header:
    if isinstance(value, int | float):
        return {"number": value}
    if not isinstance(value, rt.VmRef) or not value.isinstance(rt.HalBufferView):
        raise RefusedError("the function returns something that is neither a tensor nor a number")
    view = value.deref(rt.HalBufferView)
    data.append(_read(device, view.get_buffer(), view.byte_length) if view.byte_length else b"")
    return {"shape": list(view.shape), "element": int(view.element_type)}


def _read(device: Any, buffer: Any, size: int) -> bytes:
    """Through a staging buffer, the one way that works on every device, lavapipe included."""
    staging = device.allocator.allocate_buffer(
        memory_type=int(rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE),
        allowed_usage=int(rt.BufferUsage.TRANSFER_TARGET | rt.BufferUsage.MAPPING_SCOPED),
        allocation_size=buffer.byte_length(),
    )
    semaphore = device.create_semaphore(0)
    copied = rt.HalFence.create_at(semaphore, 1)
    device.queue_copy(buffer, staging, rt.HalFence.create_at(semaphore, 0), copied)
    copied.wait()
    return bytes(staging.map().asarray([size], np.dtype(np.uint8)))
