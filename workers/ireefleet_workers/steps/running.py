"""Hand an execution to a runner: its inputs, its files, and what its failures mean."""

import re
from collections.abc import Sequence

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.protocol.tasks import Execution
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import Tensor
from ireefleet_jobs.tensors.types import DType, raw_bytes
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import runtime_problem
from ireefleet_workers.children.pool import TENSORS, ChildKind
from ireefleet_workers.children.warm import IN_MEMORY, Response, WarmChild
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, failed
from ireefleet_workers.runner.wire import Header, Payload

_ADVICE = {
    "parameter": 'Give the weights with `parameters = { SCOPE = "FILE" }`.',
    "version mismatch": "Compile it again with this release of IREE.",
}
_NO_ROOM = re.compile(r"RESOURCE_EXHAUSTED|CUDA_ERROR_DEVICE_UNAVAILABLE")
"""The code of IREE's status, and CUDA's for a GPU in exclusive mode that another process has."""
_CRASH_ADVICE = "Check the inputs for indices out of range and for dynamic sizes that disagree."


def inputs_of(execution: Execution, attempt: Attempt) -> tuple[list[Header], list[Payload]]:
    """The calls as a runner takes them, and the bytes of their tensors."""
    calls, wanted = [], []
    for call, built in zip(execution.calls, execution.built, strict=True):
        inputs: list[Header] = []
        arguments = (*built.inputs, *[Argument()] * len(call.inputs))
        for tensor, argument in zip(call.inputs, arguments, strict=False):
            dtype = (argument.type or tensor.type).dtype
            if argument.scalar:
                inputs.append({"number": _number(tensor, dtype, attempt)})
            else:
                inputs.append({"shape": tensor.type.shape, "element": dtype.hal_code})
                wanted.append((tensor, dtype))
        calls.append({"function": built.name, "inputs": inputs})
    return calls, bytes_of(wanted, attempt)


def bytes_of(wanted: Sequence[tuple[Tensor, DType]], attempt: Attempt) -> list[Payload]:
    """Each tensor in that element type."""
    size = sum(tensor.type.count * max(tensor.type.dtype.size, d.size) for tensor, d in wanted)
    if size <= IN_MEMORY:
        return [raw_bytes(tensors.make(*each, attempt.blobs.open)) for each in wanted]
    made = []
    for tensor, dtype in wanted:
        request = {"op": "make", "tensor": tensor.model_dump_json(), "dtype": dtype.name}
        made.append(attempt.as_file(ask_about_tensors(attempt, request)[1][0]))
    return list(made)


def ask_about_tensors(
    attempt: Attempt, request: Header, payloads: Sequence[Payload] = ()
) -> Response:
    files = {digest: str(attempt.blobs.path(digest)) for digest in attempt.order.request.inputs()}
    child_limits = attempt.child_limits("Making or comparing its tensors", key="compile_timeout")
    child = attempt.child(ChildKind(TENSORS))
    reply, data = attempt.ask(child, child_limits, request | {"files": files}, payloads)
    if "error" in reply:
        raise failed(Fault.REFUSED, f"A tensor's file cannot be read: {reply['error']}")
    return reply, data


def run_request(
    execution: Execution, calls: list[Header], runner: WarmChild, attempt: Attempt
) -> Header:
    """What a runner needs to load the module and make the calls."""
    uri = device_uri(execution, attempt)
    attempt.command = f"call {', '.join(f.name for f in execution.built)} on {uri}"
    return {
        "device": uri,
        "module": attempt.show(execution.module, runner),
        "parameters": [
            {"scope": each.scope, "path": attempt.show(each.digest, runner), "format": each.format}
            for each in execution.parameters
        ],
        "calls": calls,
    }


def device_uri(execution: Execution, attempt: Attempt) -> str:
    assert attempt.device
    uri = attempt.device.uri
    return execution.driver or uri if uri.startswith("local-") else uri


def ask_runner(
    attempt: Attempt,
    runner: WarmChild,
    child_limits: ChildLimits,
    request: Header,
    payloads: Sequence[Payload] = (),
) -> Response:
    """A runner's answer, or else its crash or its refusal as a failure with advice."""
    try:
        reply, data = attempt.ask(runner, child_limits, request, payloads)
    except TaskFailedError as error:
        if error.failure.code is Fault.CRASH and child_limits.timeout_key:
            raise failed(Fault.CRASH, f"{error.failure.message} {_CRASH_ADVICE}") from None
        raise
    if refusal := reply.get("error"):
        advice = next((text for sign, text in _ADVICE.items() if sign in refusal), "")
        message = f"The runtime refused it: {runtime_problem(refusal)}. {advice}".strip()
        raise failed(Fault.MEMORY_REFUSED if _NO_ROOM.search(refusal) else Fault.REFUSED, message)
    return reply, data


def _number(tensor: Tensor, dtype: DType, attempt: Attempt) -> int | float:
    value = tensors.make(tensor, dtype, attempt.blobs.open)
    return int(value.astype("int64")) if dtype.is_exact else float(value)  # The VM's are signed.
