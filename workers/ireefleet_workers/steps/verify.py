"""Run a case on a device and judge its outputs."""

from ireefleet_jobs.answers import Verified
from ireefleet_jobs.judging import Judge
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.report import Output
from ireefleet_jobs.signatures import Argument
from ireefleet_jobs.tasks import VerifyRequest
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.sources import Ignored
from ireefleet_jobs.tensors.types import Array
from ireefleet_workers.children.warm import RUNNER
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.running import explained, output_array, run_request

_PRINTED_ELEMENTS = 64


def verify(request: VerifyRequest, attempt: Attempt) -> Verified:
    execution = request.execution
    header, inputs = run_request(execution, attempt)
    allowance = attempt.allowance("The program")
    reply, buffers = explained(
        lambda: attempt.ask(RUNNER, allowance, header | {"op": "run"}, inputs)
    )
    data = iter(buffers)
    judge = Judge(request.tolerance, request.conversions, request.random_reference)
    actual: list[tuple[str, Array]] = []
    for index, (call, described) in enumerate(zip(execution.calls, reply["outputs"], strict=True)):
        declared = (*call.function.outputs, *[Argument()] * len(described))
        got = [output_array(each, data, declared[i]) for i, each in enumerate(described)]
        prefix = f"call {index + 1} ({call.function.name}), " if len(execution.calls) > 1 else ""
        names = [f"{prefix}output {declared[i].name or i}" for i in range(len(got))]
        actual += zip(names, got, strict=True)
        if call.expect is None:
            judge.skip(prefix, got)
        else:
            want = [
                None if isinstance(t, Ignored) else t.load(attempt.blobs.open) for t in call.expect
            ]
            judge.check(prefix, names, got, want, declared)

    keeps = judge.problems or not judge.compared or judge.skipped or request.keep_outputs
    return Verified(
        failure=Failure(outcome=Outcome.MISMATCH, message=judge.summary())
        if judge.problems
        else None,
        warnings=judge.warnings(),
        compared=judge.compared,
        outputs=tuple(_keep(name, array, attempt) for name, array in actual) if keeps else (),
    )


def _keep(name: str, array: Array, attempt: Attempt) -> Output:
    kept = attempt.keep_tensor(array)
    values = show_values(array) if array.size <= _PRINTED_ELEMENTS else None
    return Output(type=str(kept.type), artifact=kept.digest, name=name, values=values)
