"""Ask the source framework what it answers, and how fast."""

from collections.abc import Sequence

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.steps.reference import Referenced, ReferenceRequest
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.spec.frontends import NUMPY
from ireefleet_jobs.tensors.signatures import Selection
from ireefleet_jobs.tensors.sources import RandomTensor, StoredTensor
from ireefleet_jobs.tensors.traits import Traits
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import framework_problem
from ireefleet_workers.children.warm import Response
from ireefleet_workers.children.watchdog import ChildLimits, failed
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.steps.inputs import bytes_of


def run(request: ReferenceRequest, attempt: Attempt) -> Referenced:
    attempt.command = f"call {request.model.name} in {request.model.frontend}"
    child_limits = attempt.child_limits("The framework")
    reply, outputs = ask_framework(
        {"op": "run"}, request.model, request.calls, attempt, child_limits
    )
    digests = map(attempt.keep_bytes, outputs)

    def stored(described: Header) -> StoredTensor:
        return StoredTensor(type=TensorType.parse(described["type"]), digest=next(digests))

    def read(described: Header) -> tuple[StoredTensor, Traits]:
        output, traits = stored(described), Traits.model_validate(described["traits"])
        if scores := described.get("selection"):
            traits = traits.replace(selection=Selection(scores=stored(scores), axis=scores["axis"]))
        return output, traits

    calls = [list(map(read, described)) for described in reply["outputs"]]
    return Referenced(
        outputs=tuple(tuple(output for output, _ in call) for call in calls),
        traits=tuple(tuple(traits for _, traits in call) for call in calls),
        warnings=tuple(reply["warnings"]),
    )


def ask_framework(
    request: Header,
    model: Model,
    calls: Sequence[BoundCall],
    attempt: Attempt,
    child_limits: ChildLimits,
    threads: int | None = None,
) -> Response:
    described, wanted = [], []
    for call in calls:
        types = []
        for tensor, argument in zip(call.inputs, call.function.inputs, strict=True):
            dtype = (argument.type or tensor.type).dtype
            types.append(str(tensor.type.with_dtype(dtype)))
            wanted.append((tensor, dtype))
        is_random = [isinstance(tensor, RandomTensor) for tensor in call.inputs]
        described.append(
            {"function": call.function.model_dump(), "inputs": types, "is_random": is_random}
        )
    inputs, child = bytes_of(wanted, attempt), attempt.frontend(model, threads)
    folder = attempt.lay_out(model.files, attempt.folder_of(child) / "source")
    request = request | {"model": model.model_dump(), "folder": str(folder), "calls": described}
    reply, data = attempt.ask(child, child_limits, request, inputs)
    if "cannot_load" in reply:
        problem = (
            f"No reference can load {model.name}, which says nothing about IREE or the inputs. "
            f"Give the case `expect` or a `reference`.\n{framework_problem(reply['cannot_load'])}"
        )
        raise failed(Fault.REFUSED, problem)
    if "error" in reply:
        raise failed(
            Fault.REFUSED, f"{_refusal(model, calls)}\n{framework_problem(reply['error'])}"
        )
    return reply, data


def _refusal(model: Model, calls: Sequence[BoundCall]) -> str:
    if model.frontend == NUMPY:
        return f"The reference, {model.name}:{model.symbol}, gives no answer to this case."
    advice = "Give `inputs` that the model accepts."
    if ours := next((call for call in calls if call.are_inputs_ours), None):
        return (
            f"{model.frontend} refuses this case, but its inputs and their sizes were ours "
            f"({ours.input_types}), so neither the model nor IREE need be at fault. {advice}"
        )
    return f"{model.frontend} itself refuses this case, so IREE is not at fault. {advice}"
