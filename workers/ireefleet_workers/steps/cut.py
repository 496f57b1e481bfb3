"""Write some of a program's operations as a program of their own."""

from ireefleet_jobs.protocol.steps.cut import CutOut, CutRequest
from ireefleet_jobs.resolve.job import Model
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.steps.inputs import bytes_of
from ireefleet_workers.steps.model_reader import ModelReader


def run(request: CutRequest, attempt: Attempt) -> CutOut:
    attempt.command = f"cut operations out of {request.model.name}"
    constants = bytes_of([(each, each.type.dtype) for each in request.constants.values()], attempt)
    reader = ModelReader(request.model, attempt)
    reply = reader.ask("cut", payloads=constants, request=request.model_dump_json())
    files = attempt.keep_all(reader.out, ".")
    model = Model(frontend=request.model.frontend, name=reply["name"], files=files)
    return CutOut(model=model, input_names=tuple(reply["input_names"]))
