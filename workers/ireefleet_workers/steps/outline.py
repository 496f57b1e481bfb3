"""List a program's operations."""

from ireefleet_jobs.protocol.steps.outline import Outlined, OutlineRequest
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.steps.model_reader import ModelReader


def run(request: OutlineRequest, attempt: Attempt) -> Outlined:
    attempt.command = f"list the operations of {request.model.name}"
    reader, imported = ModelReader(request.model, attempt), None
    if request.diagnostic:
        imported = attempt.lay_out({"input": request.diagnostic.source}, reader.out) / "input"
    reply = reader.ask("outline", request=request.model_dump_json(), imported=str(imported))
    return Outlined.model_validate_json(reply["answer"])
