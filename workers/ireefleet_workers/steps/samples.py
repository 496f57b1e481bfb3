"""The steps that turn samples into inputs, and outputs into answers, in a frontend's child."""

from collections.abc import Sequence
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.base.text import counted, printable, shorten
from ireefleet_jobs.protocol.samples import (
    Interpreted,
    InterpretRequest,
    Prepared,
    PreparedSample,
    PrepareRequest,
)
from ireefleet_jobs.results.report import ModelAnswer
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.sources import LiteralTensor, StoredTensor, Tensor
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import cause_in, framework_problem
from ireefleet_workers.children.warm import Response
from ireefleet_workers.children.watchdog import failed
from ireefleet_workers.runner.wire import Payload
from ireefleet_workers.steps.verifying import bytes_of

_MOST_WRITTEN = 1024
"""Up to so many integers are written into the answer, which spares each an artifact."""
_LONGEST_ANSWER = 50_000


def run_prepare(request: PrepareRequest, attempt: Attempt) -> Prepared:
    """Turn samples into tensors. One that cannot be read has a problem, and fails no other."""
    attempt.command = f"prepare {counted(len(request.samples), 'sample')}"
    files = [attempt.blobs.path(file.digest) for each in request.samples for file in each.files]
    reply, data = _ask("prepare", request, files, attempt)
    payloads = iter(data)
    samples = (
        PreparedSample(
            inputs={
                name: _tensor(TensorType.parse(type), next(payloads), attempt)
                for name, type in each.get("types", {}).items()
            },
            problem=framework_problem(each.get("problem", "")),
            warnings=each.get("warnings", ()),
        )
        for each in reply["samples"]
    )
    return Prepared(task=reply["task"], samples=tuple(samples), limits=reply["limits"])


def run_interpret(request: InterpretRequest, attempt: Attempt) -> Interpreted:
    """Put IREE's outputs and the right ones in the model's own terms."""
    attempt.command = f"read the outputs as {request.task or 'a text'}"
    outputs = [(each, each.type.dtype) for each in (*request.got, *request.expected)]
    reply, _ = _ask("interpret", request, bytes_of(outputs, attempt), attempt)
    if not reply["answer"]:
        return Interpreted()
    words = {
        side: printable(shorten(text, _LONGEST_ANSWER)) for side, text in reply["answer"].items()
    }
    return Interpreted(answer=ModelAnswer(**words))


def _ask(
    op: str,
    request: PrepareRequest | InterpretRequest,
    payloads: Sequence[Payload],
    attempt: Attempt,
) -> Response:
    model = request.preprocessor
    child = attempt.frontend(model)
    folder = attempt.lay_out_for(child, model.files)
    asked = {"op": op, "model": model.model_dump(), "folder": str(folder)}
    asked["request"] = request.model_dump_json()
    reply, data = attempt.ask(child, attempt.child_limits("The preprocessor"), asked, payloads)
    if "error" in reply:
        raise failed(Fault.REFUSED, framework_problem(reply["error"]), cause_in(reply))
    return reply, data


def _tensor(type: TensorType, payload: Payload, attempt: Attempt) -> Tensor:
    if type.dtype.is_exact and type.count <= _MOST_WRITTEN and not isinstance(payload, Path):
        return LiteralTensor(type=type, values=show_values(type.view(payload)))
    return StoredTensor(type=type, digest=attempt.keep_bytes(payload))
