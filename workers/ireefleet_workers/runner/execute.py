"""Load a module on a device, call it, and bring the outputs back."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

# The binding itself: `iree.runtime` adds only conveniences, and takes ten times as long to import.
from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.assertions import AssertionLog
from ireefleet_workers.runner.costs import CostMeter
from ireefleet_workers.runner.outputs import OutputReader
from ireefleet_workers.runner.wire import Buffer, Header, RefusedError


def run(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    """Make each call once, in order, on one fresh instance of the module."""
    reply = _run(request, buffers)
    # HIP's allocator keeps each freed buffer for a request of that very size, until it is trimmed.
    _device(request["device"]).allocator.trim()
    return reply


def _run(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    device, is_cpu = _device(request["device"]), _is_cpu(request)
    reader, log = (
        OutputReader(device, is_cpu=is_cpu),
        AssertionLog(OutputReader(device, is_cpu=is_cpu)),
    )
    imports = [log.module()]
    meter = CostMeter(request, device, is_cpu=is_cpu)
    loaded = LoadedModule(request, buffers, imports=imports, when_loaded=meter.note_loaded)
    outputs, assertions = list[list[Header]](), list[list[Header]]()
    cost = None
    for call in loaded.calls:
        results = loaded.invoke(call)
        cost = meter.figures()  # Before the outputs are copied for us.
        outputs.append([reader.read(results.get_variant(i)) for i in range(len(results))])
        assertions.append(log.take())
    reader.erase()
    log.reader.erase()
    return {"outputs": outputs, "assertions": assertions, "cost": cost}, [
        *reader.data,
        *log.reader.data,
    ]


class Call(NamedTuple):
    function: Any
    arguments: Any
    takes_fences: bool


class LoadedModule:
    """A fresh instance of a module, with the inputs of its calls on the device."""

    def __init__(
        self,
        request: Header,
        buffers: list[bytearray],
        *,
        streamed: bool = False,
        imports: Sequence[Any] = (),
        when_loaded: Callable[[], None] = lambda: None,
    ) -> None:
        instance, self.device = _instance(), _device(request["device"])
        with open(request["module"], "rb") as file:  # noqa: PTH123
            # Not `VmModule.mmap`, which opens the file for writing too.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        module = rt.VmModule.wrap_buffer(instance, mapped)
        parameters = rt.create_io_parameters_module(instance, *_providers(request["parameters"]))
        self.hal = rt.create_hal_module(instance, self.device)
        self.context = rt.VmContext(instance, [parameters, self.hal, *imports, module])
        when_loaded()
        self._module, self._is_cpu, data = module, _is_cpu(request), iter(buffers)
        self.calls = [self._prepare(call, data, streamed) for call in request["calls"]]

    def call_now(self, call: Header, data: Iterator[Buffer]) -> tuple[list[Header], list[Buffer]]:
        """One more call on the same instance. Gives its outputs, and their bytes."""
        results = self.invoke(self._prepare(call, data, streamed=False))
        reader = OutputReader(self.device, is_cpu=self._is_cpu)
        return [reader.read(results.get_variant(i)) for i in range(len(results))], reader.data

    def _prepare(self, call: Header, data: Iterator[Buffer], streamed: bool) -> Call:
        # The torch ABI gives each function a twin that takes fences.
        twin = self._module.lookup_function(f"{call['function']}$async") if streamed else None
        if (function := twin or self._module.lookup_function(call["function"])) is None:
            raise RefusedError(f"the module does not export {call['function']}")
        takes_fences = bool(twin) or function.reflection.get("iree.abi.model") == "coarse-fences"
        if streamed and not takes_fences:
            raise RefusedError("to be streamed, it needs --iree-execution-model=async-external")
        return Call(function, _arguments(self.device, call["inputs"], data), takes_fences)

    def invoke(self, call: Call) -> Any:
        if call.takes_fences:
            return self.stream([call])[0]
        self.context.invoke(call.function, call.arguments, results := rt.VmVariantList(8))
        return results

    def stream(self, calls: Sequence[Call]) -> list[Any]:
        """Submit them all, each behind the one before it, and wait once."""
        semaphore, outputs = self.device.create_semaphore(0), []
        fence = rt.HalFence.create_at(semaphore, 0)
        for number, call in enumerate(calls, start=1):
            arguments = rt.VmVariantList(len(call.arguments) + 2)
            for index in range(len(call.arguments)):
                _push(arguments, call.arguments.get_variant(index))
            arguments.push_ref(fence.ref)
            arguments.push_ref((fence := rt.HalFence.create_at(semaphore, number)).ref)
            outputs.append(rt.VmVariantList(8))
            self.context.invoke(call.function, arguments, outputs[-1])
        fence.wait()
        return outputs


def _is_cpu(request: Header) -> bool:
    return str(request["device"]).startswith("local-")


@cache
def _instance() -> Any:
    return rt.VmInstance()


@cache
def _device(uri: str) -> Any:
    """Open for good: opening is slow, and closing a device before its buffers crashes."""
    return rt.get_cached_hal_driver(uri.partition(":")[0]).create_device_by_uri(uri)


def _providers(archives: list[Header]) -> list[Any]:
    indices: dict[str, Any] = {}
    for archive in archives:
        index = indices.setdefault(archive["scope"], rt.ParameterIndex())
        index.load(archive["path"], format=archive["format"])
    return [index.create_provider(scope=scope) for scope, index in indices.items()]


def _arguments(device: Any, inputs: list[Header], data: Iterator[Buffer]) -> Any:
    arguments = rt.VmVariantList(len(inputs))
    for given in inputs:
        if "number" not in given:
            buffer = device.allocator.allocate_buffer_copy(
                memory_type=rt.MemoryType.DEVICE_LOCAL,
                allowed_usage=rt.BufferUsage.DEFAULT,
                device=device,
                buffer=np.frombuffer(next(data), np.uint8),
            )
            view = rt.HalBufferView(buffer, given["shape"], given["element"])
            arguments.push_ref((buffer if given.get("is_buffer") else view).ref)
        else:
            _push(arguments, given["number"])
    return arguments


def _push(arguments: Any, value: Any) -> None:
    if isinstance(value, float):
        arguments.push_float(value)
    elif isinstance(value, int):
        arguments.push_int(value)
    else:
        arguments.push_ref(value)
