"""Ask the source framework what it answers, and how fast."""

from collections.abc import Sequence

from ireefleet_jobs.answers import Referenced
from ireefleet_jobs.job import Model
from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.tasks import BoundCall, ReferenceRequest
from ireefleet_jobs.tensors.types import TensorType, raw_bytes
from ireefleet_workers.children.watchdog import Allowance, failed
from ireefleet_workers.diagnostics import framework_problem
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.steps.attempt import Attempt


def compute_reference(request: ReferenceRequest, attempt: Attempt) -> Referenced:
    attempt.command = f"call {request.model.name} in {request.model.frontend}"
    allowance = attempt.allowance("The framework")
    reply, buffers = ask_framework({"op": "run"}, request.model, request.calls, attempt, allowance)
    data = iter(buffers)
    return Referenced(
        outputs=tuple(
            tuple(attempt.keep_tensor(TensorType.parse(type).view(next(data))) for type in types)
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
) -> tuple[Header, list[bytearray]]:
    described, buffers = [], []
    for call in calls:
        types = []
        for tensor, argument in zip(call.inputs, call.function.inputs, strict=True):
            array = tensor.load(attempt.blobs.open)
            array = array.astype((argument.type or tensor.type).dtype.numpy, copy=False)
            types.append(str(TensorType.of(array)))
            buffers.append(raw_bytes(array))
        described.append({"function": call.function.model_dump(), "inputs": types})
    folder = attempt.lay_out(model.files, "source")
    request = request | {"model": model.model_dump(), "folder": str(folder), "calls": described}
    reply, data = attempt.ask(model.frontend, allowance, request, buffers, threads)
    if "error" in reply:
        raise failed(
            Outcome.ERROR,
            f"{model.frontend} itself refuses this case, so IREE is not at fault. "
            f"Give `inputs` that the model accepts.\n{framework_problem(reply['error'])}",
        )
    return reply, data
