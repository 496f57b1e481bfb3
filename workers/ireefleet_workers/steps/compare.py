"""Sort the runs of one case into groups that agree."""

from ireefleet_jobs.protocol.steps.compare import Compared, CompareRequest
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.warm import IN_MEMORY
from ireefleet_workers.steps.inputs import ask_about_tensors


def run(request: CompareRequest, attempt: Attempt) -> Compared:
    sizes = (sum(TensorType.parse(each.type).byte_size for each in run) for run in request.runs)
    if max(sizes) <= IN_MEMORY:
        return tensors.compare(request, attempt.blobs.open)
    reply, _ = ask_about_tensors(attempt, {"op": "compare", "request": request.model_dump_json()})
    return Compared.model_validate_json(reply["answer"])
