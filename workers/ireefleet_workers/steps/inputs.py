"""Make the bytes of a case's tensors: here if they are small, and else in a child."""

from collections.abc import Sequence

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.protocol.calls import Execution
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import FormulaTensor, Tensor, is_buffer
from ireefleet_jobs.tensors.types import DType, raw_bytes
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.pool import TENSORS, ChildKind
from ireefleet_workers.children.warm import IN_MEMORY, Response
from ireefleet_workers.children.watchdog import failed
from ireefleet_workers.runner.wire import Header, Payload
from ireefleet_workers.sessions.session import ModuleCalls


def module_calls(execution: Execution, attempt: Attempt) -> ModuleCalls:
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
                inputs[-1] |= {"is_buffer": True} if is_buffer(tensor) else {}
                wanted.append((tensor, dtype))
        outputs = [_declared(each) for each in built.outputs]
        calls.append({"function": built.name, "inputs": inputs, "outputs": outputs})
    return ModuleCalls(execution.module, execution.parameters, calls, bytes_of(wanted, attempt))


def _declared(output: Argument) -> Header:
    if output.scalar:
        return {"number": None}
    return {"element": output.type.dtype.hal_code} if output.type else {}


def bytes_of(wanted: Sequence[tuple[Tensor, DType]], attempt: Attempt) -> list[Payload]:
    """Each tensor in that element type."""
    size = sum(tensor.type.count * max(tensor.type.dtype.size, d.size) for tensor, d in wanted)
    size += sum(tensor.skip for tensor, _ in wanted if isinstance(tensor, FormulaTensor))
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


def _number(tensor: Tensor, dtype: DType, attempt: Attempt) -> int | float:
    value = tensors.make(tensor, dtype, attempt.blobs.open)
    return int(value.astype("int64")) if dtype.is_exact else float(value)  # The VM's are signed.
