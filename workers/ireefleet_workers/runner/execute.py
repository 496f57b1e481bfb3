"""Load a module on a device, call it, and bring the outputs back.

IREE's own tests assert through the module `check`, which no wheel has and a module may do without,
in silence. Ours only notes the operands: like outputs, they are judged outside the runner.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.costs import CostMeter
from ireefleet_workers.runner.wire import Buffer, Header, RefusedError

# Without HOST_CACHED, CUDA and HIP give write-combined memory, which the host reads very slowly.
_STAGING_MEMORY = (
    int(rt.MemoryType.HOST_LOCAL)
    | int(rt.MemoryType.DEVICE_VISIBLE)
    | int(rt.MemoryType.HOST_CACHED)
)
_STAGING_USAGE = int(rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING_SCOPED)
_ALLOCATORS: list[str] = []
_CALLING_CONVENTIONS = {
    "expect_true": "0i_v",
    "expect_false": "0i_v",
    "expect_all_true": "0rr_v",
    "expect_eq": "0rrr_v",
    "expect_almost_eq": "0rrrff_v",
}


class OutputReader:
    """Reads outputs through staging buffers, the one way that works on every GPU and lavapipe."""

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
            size = buffer.byte_length()
            staging.fill_zero(0, size)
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


class AssertionLog:
    def __init__(self, reader: OutputReader) -> None:
        self.reader, self._entries = reader, list[Header]()

    def module(self) -> Any:
        interface = rt.PyModuleInterface("check", lambda _: None)
        for kind, convention in _CALLING_CONVENTIONS.items():
            note: Callable[..., None] = partial(self._note, kind, convention.startswith("0r"))
            interface.export(kind, convention, note)
        return interface.create()

    def take(self) -> list[Header]:
        """Give the assertions that were evaluated since the last time."""
        taken = self._entries
        self._entries = []
        return taken

    def _note(self, kind: str, takes_a_device: bool, _state: object, *operands: Any) -> None:
        read = [self.reader.read(each) for each in operands[takes_a_device:]]
        self._entries.append({"kind": kind, "operands": read})


# The binding itself: `iree.runtime` adds only conveniences, and takes ten times as long to import.


def run(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    """Make each call once, in order, on one fresh instance of the module."""
    reply = _run(request, buffers)
    # HIP's allocator keeps each freed buffer for a request of that very size, until it is trimmed.
    _device(request["device"]).allocator.trim()
    return reply


def _run(request: Header, buffers: list[bytearray]) -> tuple[Header, list[Buffer]]:
    device = _device(request["device"])
    is_cpu = _is_cpu(request)
    reader = OutputReader(device, is_cpu=is_cpu)
    log = AssertionLog(OutputReader(device, is_cpu=is_cpu))
    imports = [log.module()]
    meter = CostMeter(request, device, is_cpu=is_cpu)
    loaded = LoadedModule(request, buffers, imports=imports, when_loaded=meter.note_loaded)
    meter.note_inputs(sum(map(len, buffers)))
    outputs, assertions = list[list[Header]](), list[list[Header]]()
    cost = None
    for results in loaded.invoke_each(loaded.calls):
        cost = meter.figures()  # Before the outputs are copied for us.
        outputs.append([reader.read(results.get_variant(i)) for i in range(len(results))])
        assertions.append(log.take())
    reader.erase()
    log.reader.erase()
    return {"outputs": outputs, "assertions": assertions, "cost": cost}, [
        *reader.data,
        *log.reader.data,
    ]


class Link(NamedTuple):
    """An input that is an output of an earlier call."""

    calls_back: int
    output: int
    shape: Sequence[int | None]
    """What the input must be. A size of None may be any."""

    def value_in(self, earlier: Sequence[Any]) -> Any:
        value = earlier[-self.calls_back].get_variant(self.output)
        if isinstance(value, rt.VmRef) and value.isinstance(rt.HalBufferView):
            # A module from PyTorch checks no shape, and would read past a small tensor.
            shape = value.deref(rt.HalBufferView).shape
            fits = (taken in (None, size) for size, taken in zip(shape, self.shape, strict=False))
            if len(shape) != len(self.shape) or not all(fits):
                raise RefusedError(
                    f"output {self.output} of an earlier call has the shape {list(shape)}, which "
                    "the input that it is passed to does not take"
                )
        return value


class Call(NamedTuple):
    function: Any
    values: Sequence[Any]
    """Its inputs: numbers, what is on the device, and links."""
    arguments: Any
    """The same as the VM takes them, unless any is a link."""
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
        instance = _instance()
        self.device = _device(request["device"])
        *further, module = map(_module_at, (*request.get("modules", ()), request["module"]))
        parameters = rt.create_io_parameters_module(instance, *_providers(request["parameters"]))
        self.hal = rt.create_hal_module(instance, self.device)
        self.context = rt.VmContext(instance, [parameters, self.hal, *imports, *further, module])
        when_loaded()
        self._module = module
        self._is_cpu = _is_cpu(request)
        self._shared: dict[str, Any] = {}
        """The named buffers, by their files."""
        data = iter(buffers)
        self.calls = [self._prepare(call, data, streamed) for call in request["calls"]]

    def call_now(self, call: Header, data: Iterator[Buffer]) -> tuple[list[Header], list[Buffer]]:
        """Make one more call on the same instance, and give its outputs and their bytes."""
        results = self.invoke(self._prepare(call, data, streamed=False))
        return self.read(results)

    def read(self, results: Any) -> tuple[list[Header], list[Buffer]]:
        reader = OutputReader(self.device, is_cpu=self._is_cpu)
        return [reader.read(results.get_variant(i)) for i in range(len(results))], reader.data

    def put(self, given: Header, data: Buffer) -> Any:
        """Copy a tensor to the device."""
        buffer = self.device.allocator.allocate_buffer_copy(
            memory_type=rt.MemoryType.DEVICE_LOCAL,
            allowed_usage=rt.BufferUsage.DEFAULT,
            device=self.device,
            buffer=np.frombuffer(data, np.uint8),
        )
        view = rt.HalBufferView(buffer, given["shape"], given["element"])
        return (buffer if given.get("is_buffer") else view).ref

    def _value_of(self, given: Header, data: Iterator[Buffer]) -> Any:
        if "number" in given:
            return given["number"]
        if "calls_back" in given:
            return Link(given["calls_back"], given["output"], given["shape"])
        if not given.get("is_shared"):
            return self.put(given, next(data))
        if given["file"] not in self._shared:
            self._shared[given["file"]] = self.put(given, next(data))
        return self._shared[given["file"]]

    def _prepare(self, call: Header, data: Iterator[Buffer], streamed: bool) -> Call:
        values = [self._value_of(given, data) for given in call["inputs"]]
        return self.call_of(call["function"], values, streamed=streamed)

    def call_of(self, name: str, values: Sequence[Any], *, streamed: bool = False) -> Call:
        # The torch ABI gives each function a twin that takes fences.
        twin = self._module.lookup_function(f"{name}$async") if streamed else None
        if (function := twin or self._module.lookup_function(name)) is None:
            raise RefusedError(f"the module does not export {name}")
        takes_fences = bool(twin) or function.reflection.get("iree.abi.model") == "coarse-fences"
        if streamed and not takes_fences:
            raise RefusedError("to be streamed, it needs --iree-execution-model=async-external")
        has_links = any(isinstance(each, Link) for each in values)
        return Call(function, values, None if has_links else _arguments(values, ()), takes_fences)

    def invoke_each(self, calls: Sequence[Call]) -> Iterator[Any]:
        """Make calls in order, and yield the results of each."""
        earlier: list[Any] = []
        for call in calls:
            earlier.append(self.invoke(call, earlier))
            yield earlier[-1]

    def invoke(self, call: Call, earlier: Sequence[Any] = ()) -> Any:
        """`earlier` has the results of the calls before it."""
        if call.takes_fences:
            return self.stream([call], earlier)[-1]
        results = rt.VmVariantList(8)
        arguments = _arguments(call.values, earlier) if call.arguments is None else call.arguments
        self.context.invoke(call.function, arguments, results)
        return results

    def stream(self, calls: Sequence[Call], earlier: Sequence[Any] = ()) -> list[Any]:
        """Submit them all, each behind the one before it, and wait once."""
        semaphore, outputs = self.device.create_semaphore(0), list(earlier)
        fence = rt.HalFence.create_at(semaphore, 0)
        for number, call in enumerate(calls, start=1):
            arguments = _arguments(call.values, outputs)
            arguments.push_ref(fence.ref)
            fence = rt.HalFence.create_at(semaphore, number)
            arguments.push_ref(fence.ref)
            outputs.append(rt.VmVariantList(8))
            self.context.invoke(call.function, arguments, outputs[-1])
        fence.wait()
        return outputs


def _is_cpu(request: Header) -> bool:
    return str(request["device"]).startswith("local-")


@cache
def _instance() -> Any:
    return rt.VmInstance()


def _module_at(path: str) -> Any:
    with open(path, "rb") as file:  # noqa: PTH123
        # Not `VmModule.mmap`, which opens the file for writing too.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return rt.VmModule.wrap_buffer(_instance(), mapped)


def use_flags(flags: Sequence[str]) -> None:
    """Apply flags of IREE's tools to the devices that are opened from now on."""
    for flag in flags:
        name, _, value = flag.partition("=")
        if name == "--device_allocator":  # The tools read this one themselves.
            _ALLOCATORS.append(value)
        else:
            rt.parse_flags(flag)


@cache
def _device(uri: str) -> Any:
    """Open for good: opening is slow, and closing a device before its buffers crashes."""
    driver = rt.get_cached_hal_driver(uri.partition(":")[0])
    return driver.create_device_by_uri(uri, allocators=_ALLOCATORS or None)


def _providers(archives: list[Header]) -> list[Any]:
    indices: dict[str, Any] = {}
    for archive in archives:
        index = indices.setdefault(archive["scope"], rt.ParameterIndex())
        index.load(archive["path"], format=archive["format"])
    return [index.create_provider(scope=scope) for scope, index in indices.items()]


def _arguments(values: Sequence[Any], earlier: Sequence[Any]) -> Any:
    arguments = rt.VmVariantList(len(values) + 2)  # Two fences may follow.
    for each in values:
        value = each.value_in(earlier) if isinstance(each, Link) else each
        if isinstance(value, float):
            arguments.push_float(value)
        elif isinstance(value, int):
            arguments.push_int(value)
        else:
            arguments.push_ref(value)
    return arguments
