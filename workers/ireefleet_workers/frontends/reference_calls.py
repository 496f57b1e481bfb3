"""Call a model in its own framework: for the right outputs, or for its time."""

import time
from collections.abc import Callable, Sequence

from ireefleet_jobs.tensors.comparison import Tolerance, bounds_for, compare_values
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.types import Array, TensorType, raw_bytes
from ireefleet_workers.frontends import Frontend, Reference, Source
from ireefleet_workers.runner import wire
from ireefleet_workers.runner.sampling import Sampler, one_by_one, rounds_for
from ireefleet_workers.runner.wire import Response

Call = Callable[[], list[Array]]


_CHEAP_SECONDS = 5
"""Calls that take longer are not repeated."""


_UNSTEADY = (
    "The framework's own answer to this case changes from run to run, so no module can match it. "
    "Export the model for inference, without dropout, or pass its random numbers as inputs."
)


def run(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> Response:
    reference, calls = _prepare(frontend, source, request, data)
    start = time.monotonic()
    outputs = _outputs_of(calls)
    is_cheap = time.monotonic() - start < _CHEAP_SECONDS
    functions = [Function.model_validate(call["function"]) for call in request["calls"]]
    warnings = [caveat for function in functions for caveat in reference.caveats(function)]
    # State changes an answer too, which only a fresh load rules out. Most models are spared it.
    if is_cheap and not warnings and not _repeats(calls, outputs):
        _, fresh_calls = _prepare(frontend, source, request, data)
        if not _repeats(fresh_calls, outputs):
            warnings.append(_UNSTEADY)
    types = [[str(TensorType.of(array)) for array in arrays] for arrays in outputs]
    tensors = [raw_bytes(array) for arrays in outputs for array in arrays]
    return {"outputs": types, "warnings": warnings}, tensors


def take_samples(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> Response:
    reference, calls = _prepare(frontend, source, request, data)
    seconds = request["seconds"]
    sampler = Sampler(one_by_one(lambda: [call() for call in calls]), seconds / 5)
    rounds = rounds_for(seconds, request["fewest"], sampler.estimate)
    samples = [sampler.sample(seconds / rounds) for _ in range(rounds)]
    return {"samples": samples, "engine": reference.engine}, []


def _prepare(
    frontend: Frontend, source: Source, request: wire.Header, data: list[bytearray]
) -> tuple[Reference, list[Call]]:
    reference, buffers = frontend.load(source), iter(data)
    calls = []
    for call in request["calls"]:
        inputs = [TensorType.parse(type).view(next(buffers)) for type in call["inputs"]]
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
