"""Ask the source framework what it answers, and how fast."""

from collections.abc import Sequence

from ireefleet_jobs.answers import Referenced
from ireefleet_jobs.faults import Fault
from ireefleet_jobs.job import Model
from ireefleet_jobs.tasks import BoundCall, ReferenceRequest
from ireefleet_jobs.tensors.sources import Stored
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.children.warm import Response
from ireefleet_workers.children.watchdog import Allowance, failed
from ireefleet_workers.diagnostics import framework_problem
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.running import bytes_of


def compute_reference(request: ReferenceRequest, attempt: Attempt) -> Referenced:
    attempt.command = f"call {request.model.name} in {request.model.frontend}"
    allowance = attempt.allowance("The framework")
    reply, outputs = ask_framework({"op": "run"}, request.model, request.calls, attempt, allowance)
    digests = map(attempt.keep_bytes, outputs)
    return Referenced(
        outputs=tuple(
            tuple(Stored(type=TensorType.parse(type), digest=next(digests)) for type in types)
            for types in reply["outputs"]
        ),
        warnings=tuple(reply["warnings"]),
    )


def ask_framework(
    request: Header,
    model: Model,
    calls: Sequence[BoundCall],
    attempt: Attempt,
    allowance: Allowance,
    threads: int | None = None,
) -> Response:
    described, wanted = [], []
    for call in calls:
        types = []
        for tensor, argument in zip(call.inputs, call.function.inputs, strict=True):
            dtype = (argument.type or tensor.type).dtype
            types.append(str(tensor.type.with_dtype(dtype)))
            wanted.append((tensor, dtype))
        described.append({"function": call.function.model_dump(), "inputs": types})
    inputs, child = bytes_of(wanted, attempt), attempt.frontend(model, threads)
    folder = attempt.lay_out(model.files, attempt.folder_of(child) / "source")
    request = request | {"model": model.model_dump(), "folder": str(folder), "calls": described}
    reply, data = attempt.ask(child, allowance, request, inputs)
    if "error" in reply:
        raise failed(
            Fault.REFUSED,
            f"{model.frontend} itself refuses this case, so IREE is not at fault. "
            f"Give `inputs` that the model accepts.\n{framework_problem(reply['error'])}",
        )
    return reply, data
