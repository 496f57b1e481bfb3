"""Run a case on a device and judge its outputs."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.tensors.sources import IgnoredOutput
from ireefleet_workers.attempts import tensors
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.warm import IN_MEMORY
from ireefleet_workers.runner.wire import Payload
from ireefleet_workers.sessions import open_session
from ireefleet_workers.steps.inputs import (
    ask_about_tensors,
    module_calls,
)


def run(request: VerifyRequest, attempt: Attempt) -> Verified:
    execution = request.execution
    program = module_calls(execution, attempt)
    with closing(open_session(attempt, request.toolchain, execution.driver)) as session:
        session.load(program)
        described, assertions, outputs = session.call(attempt.child_limits("The program"))

    expected = (each for call in execution.calls for each in call.expect or ())
    size = sum(each.type.byte_size for each in expected if not isinstance(each, IgnoredOutput))
    in_memory = [each for each in outputs if not isinstance(each, Path)]
    kept: Sequence[Payload]
    if size <= IN_MEMORY and len(in_memory) == len(outputs):
        verified, kept = tensors.judge(
            request, described, assertions, in_memory, attempt.blobs.open
        )
    else:
        asking = {"op": "judge", "request": request.model_dump_json(), "outputs": described}
        reply, kept = ask_about_tensors(attempt, asking | {"assertions": assertions}, outputs)
        verified = Verified.model_validate_json(reply["answer"])
    for each in kept:
        attempt.keep_bytes(each)
    return verified.replace(warnings=(*verified.warnings, *session.warnings), cost=session.cost)
