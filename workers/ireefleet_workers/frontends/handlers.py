"""The warm child of one frontend: answers its node's requests through the `Frontend` interface."""

import importlib
import os
import socket
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.protocol.calls import PinnedFunction
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.spec.frontends import FRONTENDS, Route
from ireefleet_jobs.tensors.comparison import Tolerance, bounds_for, compare_values
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.types import Array, TensorType, raw_bytes
from ireefleet_workers.frontends import Conversion, Frontend, Reference, Source, mlir
from ireefleet_workers.runner import wire
from ireefleet_workers.runner.sampling import Sampler, one_by_one, rounds_for

Response = tuple[wire.Header, list[wire.Buffer]]
Call = Callable[[], list[Array]]

_CHEAP_SECONDS = 5
"""Calls that take longer are not repeated."""
_UNSTEADY = (
    "The framework's own answer to this case changes from run to run, so no module can match it. "
    "Export the model for inference, without dropout, or pass its random numbers as inputs."
)


_FRAMEWORKS = {package for each in FRONTENDS.values() for package in each.packages}


class FrontendServer:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def frontend(self) -> Frontend:
        """Loaded by the first request, so that a broken framework is an answer, not a death."""
        try:
            frontend: Frontend = importlib.import_module(f"{__package__}.{self._name}").FRONTEND
            frontend.preload()
        except (ImportError, OSError) as error:
            raise wire.BrokenInstallationError(f"{self._name} does not load: {error}") from None
        return frontend

    def save(self, request: wire.Header, _: list[bytearray]) -> Response:
        return {"saved": self.frontend.save(_source(request), Path(request["out"]))}, []

    def signatures(self, request: wire.Header, _: list[bytearray]) -> Response:
        functions = self.frontend.signatures(_source(request))
        return {"functions": [function.model_dump() for function in functions]}, []

    def convert(self, request: wire.Header, _: list[bytearray]) -> Response:
        pins = tuple(PinnedFunction.model_validate(each) for each in request["pins"])
        out, route = Path(request["out"]), Route(request["route"])
        made = self.frontend.convert(
            Conversion(_source(request), out, route, pins, request["as_text"])
        )
        parameters = made.parameters and str(made.parameters)
        said = {"steps": made.steps, "warnings": made.warnings}
        return {"path": str(made.path), "parameters": parameters, **said}, []

    def describe(self, request: wire.Header, _: list[bytearray]) -> Response:
        functions, element_types = mlir.describe(Path(request["path"]))
        dumped = [function.model_dump() for function in functions]
        return {"functions": dumped, "element_types": sorted(element_types)}, []

    def run(self, request: wire.Header, buffers: list[bytearray]) -> Response:
        reference, calls = self._calls(request, buffers)
        start = time.monotonic()
        outputs = _outputs_of(calls)
        is_cheap = time.monotonic() - start < _CHEAP_SECONDS
        functions = [Function.model_validate(call["function"]) for call in request["calls"]]
        warnings = [caveat for function in functions for caveat in reference.caveats(function)]
        # State changes an answer too, which only a fresh load rules out. Most models are spared it.
        if is_cheap and not warnings and not _repeats(calls, outputs):
            warnings += [] if _repeats(self._calls(request, buffers)[1], outputs) else [_UNSTEADY]
        types = [[str(TensorType.of(array)) for array in arrays] for arrays in outputs]
        data: list[wire.Buffer] = [raw_bytes(array) for arrays in outputs for array in arrays]
        return {"outputs": types, "warnings": warnings}, data

    def time(self, request: wire.Header, buffers: list[bytearray]) -> Response:
        reference, calls = self._calls(request, buffers)
        seconds = request["seconds"]
        sampler = Sampler(one_by_one(lambda: [call() for call in calls]), seconds / 5)
        rounds = rounds_for(seconds, request["fewest"], sampler.estimate)
        samples = [sampler.sample(seconds / rounds) for _ in range(rounds)]
        return {"samples": samples, "engine": reference.engine}, []

    def _calls(
        self, request: wire.Header, buffers: list[bytearray]
    ) -> tuple[Reference, list[Call]]:
        reference, data = self.frontend.load(_source(request)), iter(buffers)
        calls = []
        for call in request["calls"]:
            inputs = [TensorType.parse(type).view(next(data)) for type in call["inputs"]]
            calls.append(reference.prepare(Function.model_validate(call["function"]), inputs))
        return reference, calls


def _outputs_of(calls: Sequence[Call]) -> list[list[Array]]:
    return [[array.copy() for array in call()] for call in calls]


def _repeats(calls: Sequence[Call], outputs: list[list[Array]]) -> bool:
    try:
        again = _outputs_of(calls)
    except Exception:  # Its state may have run out, which is no fault of the case.
        return False
    return all(all(map(_agree, got, want)) for got, want in zip(again, outputs, strict=True))


def _agree(got: Array, want: Array) -> bool:
    """Within the default tolerance, since threads may add in another order."""
    type = TensorType.of(want)
    bounds = bounds_for(want, Tolerance(), type.dtype)
    return TensorType.of(got) == type and compare_values(got, want, bounds) is None


def _source(request: wire.Header) -> Source:
    source = Source(Model.model_validate(request["model"]), Path(request["folder"]))
    os.chdir(source.folder)  # Users' code finds its files there, and diagnostics stay short.
    return source


def _is_refusal(error: BaseException) -> bool:
    """Whether it came out of a framework or of IREE. Anything else is a bug of ours."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    modules = [type(error).__module__, *(each.f_globals.get("__name__", "") for each in frames)]
    packages = {name.partition(".")[0] for name in modules}
    return isinstance(error, InputError) or not packages.isdisjoint(_FRAMEWORKS)


def preload(name: str) -> None:
    FrontendServer(name).frontend  # noqa: B018
    mlir.FRONTEND.preload()


def serve(channel: socket.socket, name: str) -> None:
    host = FrontendServer(name)
    operations = ("save", "signatures", "convert", "describe", "run", "time")
    wire.serve(channel, {op: getattr(host, op) for op in operations}, _is_refusal)
