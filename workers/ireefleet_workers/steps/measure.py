"""Say how far each of some tensors is from the one that it should be."""

from ireefleet_jobs.protocol.steps.measure import Measured, MeasureRequest
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.warm import IN_MEMORY
from ireefleet_workers.steps.inputs import ask_about_tensors


def run(request: MeasureRequest, attempt: Attempt) -> Measured:
    if all(each.type.byte_size <= IN_MEMORY for pair in request.pairs for each in pair):
        return tensors.measure(request, attempt.blobs.open)
    reply, _ = ask_about_tensors(attempt, {"op": "measure", "request": request.model_dump_json()})
    return Measured.model_validate_json(reply["answer"])
