"""Hand an execution to a runner, and turn what comes back into arrays."""

from collections.abc import Callable, Iterator

import numpy as np

from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.signatures import Argument
from ireefleet_jobs.tasks import Execution
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of_hal_code, raw_bytes
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.diagnostics import runtime_problem
from ireefleet_workers.runner.wire import Buffer, Header
from ireefleet_workers.steps.attempt import Attempt

_ADVICE = {
    "parameter": 'Give the weights with `parameters = { SCOPE = "FILE" }`.',
    "version mismatch": "Compile it again with this release of IREE.",
}
_CRASH_ADVICE = "Check the inputs for indices out of range and for dynamic sizes that disagree."


def run_request(execution: Execution, attempt: Attempt) -> tuple[Header, list[Buffer]]:
    """What a runner needs to load the module and make the calls."""
    calls, buffers = [], list[Buffer]()
    for call, built in zip(execution.calls, execution.built, strict=True):
        arrays = [tensor.load(attempt.blobs.open) for tensor in call.inputs]
        wanted = (*built.inputs, *[Argument()] * len(arrays))
        inputs = [
            _pass(array, argument, buffers) for array, argument in zip(arrays, wanted, strict=False)
        ]
        calls.append({"function": built.name, "inputs": inputs})
    uri = device_uri(execution, attempt)
    attempt.command = f"call {', '.join(f.name for f in execution.built)} on {uri}"
    request = {
        "device": uri,
        "module": str(attempt.blobs.path(execution.module)),
        "parameters": [
            {
                "scope": each.scope,
                "path": str(attempt.blobs.path(each.digest)),
                "format": each.format,
            }
            for each in execution.parameters
        ],
        "calls": calls,
    }
    return request, buffers


def device_uri(execution: Execution, attempt: Attempt) -> str:
    assert attempt.device
    uri = attempt.device.uri
    return execution.driver or uri if uri.startswith("local-") else uri


def explained(ask: Callable[[], tuple[Header, list[bytearray]]]) -> tuple[Header, list[bytearray]]:
    """A runner's answer, or else its crash or its refusal as a failure with advice."""
    try:
        reply, data = ask()
    except TaskFailedError as error:
        if error.failure.outcome is Outcome.CRASH and not error.failure.from_outside:
            raise failed(Outcome.CRASH, f"{error.failure.message} {_CRASH_ADVICE}") from None
        raise
    if refusal := reply.get("error"):
        exhausted = "MemoryError" in refusal or "RESOURCE_EXHAUSTED" in refusal
        advice = next((text for sign, text in _ADVICE.items() if sign in refusal), "")
        message = f"The runtime refused it: {runtime_problem(refusal)}. {advice}".strip()
        raise failed(Outcome.OUT_OF_MEMORY if exhausted else Outcome.ERROR, message)
    return reply, data


def output_array(described: Header, data: Iterator[bytearray], argument: Argument) -> Array:
    """An output as the function declares it: the runtime forgets signs and widens scalars."""
    declared = argument.type.dtype if argument.type else None
    if "number" in described:
        number = np.array(described["number"])
        return number.astype(declared.numpy) if declared else number
    try:
        dtype = dtype_of_hal_code(described["element"])
    except ValueError as error:
        raise failed(Outcome.ERROR, str(error)) from None
    if dtype.kind == "bool":  # Only the lowest bit of an i1's byte means anything.
        bits: Array = np.frombuffer(next(data), np.uint8) & 1
        return bits.astype(bool).reshape(described["shape"])
    if declared and declared.differs_only_in_sign(dtype):
        dtype = declared
    return TensorType(tuple(described["shape"]), dtype).view(next(data))


def _pass(array: Array, argument: Argument, buffers: list[Buffer]) -> Header:
    dtype = (argument.type or TensorType.of(array)).dtype
    if not dtype.differs_only_in_sign(TensorType.of(array).dtype):
        with np.errstate(over="ignore"):  # A demoted input, of which the result already warns.
            array = array.astype(dtype.numpy, copy=False)
    if argument.scalar:
        return {"number": int(array) if dtype.is_exact else float(array)}
    buffers.append(raw_bytes(array))
    return {"shape": array.shape, "element": dtype.hal_code}
