"""Run a case on a device and judge its outputs."""

from collections.abc import Sequence
from pathlib import Path

from ireefleet_jobs.protocol.answers import Verified
from ireefleet_jobs.protocol.tasks import VerifyRequest
from ireefleet_jobs.tensors.sources import IgnoredOutput
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.warm import IN_MEMORY
from ireefleet_workers.runner.wire import Payload
from ireefleet_workers.steps.running import (
    ask_about_tensors,
    ask_runner,
    device_uri,
    inputs_of,
    run_request,
)


def verify(request: VerifyRequest, attempt: Attempt) -> Verified:
    execution = request.execution
    calls, inputs = inputs_of(execution, attempt)
    runner = attempt.runner(device_uri(execution, attempt))
    header = run_request(execution, calls, runner, attempt) | {"op": "run"}
    reply, outputs = ask_runner(
        attempt, runner, attempt.child_limits("The program"), header, inputs
    )

    expected = (each for call in execution.calls for each in call.expect or ())
    size = sum(each.type.byte_size for each in expected if not isinstance(each, IgnoredOutput))
    in_memory = [each for each in outputs if not isinstance(each, Path)]
    kept: Sequence[Payload]
    if size <= IN_MEMORY and len(in_memory) == len(outputs):
        verified, kept = tensors.judge(request, reply["outputs"], in_memory, attempt.blobs.open)
    else:
        asking = {"op": "judge", "request": request.model_dump_json(), "outputs": reply["outputs"]}
        reply, kept = ask_about_tensors(attempt, asking, outputs)
        verified = Verified.model_validate_json(reply["answer"])
    for each in kept:
        attempt.keep_bytes(each)
    return verified
