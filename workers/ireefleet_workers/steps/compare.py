"""Sort the runs of one case into camps that agree."""

from ireefleet_jobs.answers import Compared
from ireefleet_jobs.judging import disagreement
from ireefleet_jobs.tasks import CompareRequest
from ireefleet_jobs.tensors.types import Array, TensorType
from ireefleet_workers.steps.attempt import Attempt


def compare_runs(request: CompareRequest, attempt: Attempt) -> Compared:
    def load(run: int) -> list[Array]:
        return [
            TensorType.parse(output.type).view(attempt.blobs.path(output.artifact).read_bytes())
            for output in request.runs[run]
        ]

    def differ(one: int, other: int) -> str:
        names = [output.name for output in request.runs[one]]
        return disagreement(names, load(one), load(other), request.tolerance, request.conversions)

    camps: list[list[int]] = []
    for run in range(len(request.runs)):
        if camp := next((camp for camp in camps if not differ(camp[0], run)), None):
            camp.append(run)
        else:
            camps.append([run])
    difference = differ(camps[0][0], camps[1][0]) if len(camps) > 1 else ""
    return Compared(camps=tuple(map(tuple, camps)), difference=difference)
