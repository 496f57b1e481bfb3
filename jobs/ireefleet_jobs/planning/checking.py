"""One case on one module: check its calls, get the reference, verify, and time."""

from collections.abc import Sequence
from dataclasses import replace

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.iree.toolchains import has_old_comparison
from ireefleet_jobs.planning.building import ModelBuild
from ireefleet_jobs.planning.cases import bind_case
from ireefleet_jobs.planning.flow import Flow, Verdict
from ireefleet_jobs.planning.peers import blame, cross_check
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.redrawing import has_random_inputs
from ireefleet_jobs.planning.references import right_outputs
from ireefleet_jobs.planning.timing import timed_verdict
from ireefleet_jobs.planning.tool_limits import needs_for
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import Bundling
from ireefleet_jobs.tensors.sources import IgnoredOutput
from ireefleet_jobs.tensors.traits import Doubt

_ITS_OWN_REFERENCE = "This target is the reference, so nothing checked it."
_NOT_TIMED = "It was not timed, since an emulator's times say nothing of a real device."
_NOTHING_TO_ACCEPT = "`accept` had nothing to compare with. Give `expect` or a `reference`."


def check_case(
    pair: ProgramOnTarget,
    build: ModelBuild,
    pending: PendingResult,
    needs: Needs,
    instead: Needs | None = None,
) -> Flow[Verdict]:
    assert build.compiled
    try:
        calls = bind_case(pending.case, build.functions, build.compiled.functions)
    except InputError as problem:
        return pending.failed(Step.VERIFY, Failure.of(Fault.REFUSED, str(problem)))
    assert pending.case
    case = pending.case

    if case.reference_problem:
        return pending.failed(Step.REFERENCE, Failure.of(Fault.REFUSED, case.reference_problem))
    if isinstance(narrowed := (yield from needs_for(pair, calls, needs)), Failure):
        return pending.failed(Step.VERIFY, narrowed)
    needs, answers = narrowed, None
    if any(call.expect is None for call in calls):
        answers = yield from right_outputs(pair, build, pending, calls)
    if answers:
        pending = answers.pending
        if answers.failure:
            return pending.failed(Step.REFERENCE, answers.failure)
        calls = tuple(answers.calls)

    if pair.job.bundling is Bundling.PREPARING:
        return pending.verdict(Step.COMPILE, Outcome.COMPILED)

    execution = build.execution_of(pair, calls)
    doubt = answers.doubt if answers else None
    proves_nothing = bool(doubt and doubt.is_fatal)
    request = VerifyRequest(
        software=pair.runtime,
        position=pending.position + "+" * pending.moves,
        execution=execution,
        tolerance=case.tolerance.under(
            pair.target.thresholds, is_old_tool=has_old_comparison(pair.target.toolchain)
        ),
        conversions=dict(build.conversions),
        keep_outputs=pair.job.keep_outputs or proves_nothing,
    )
    task = pair.task(request, pending.label, needs, instead)
    task = replace(task, device_memory=_least_memory(build.compiled, calls))
    verified: FinishedTask[Verified] = yield task
    pending = pending.after(verified).noting(
        outputs=list(verified.answer.outputs),
        metrics=verified.answer.metrics,
        run=verified.answer.cost,
        wrong_outputs=list(verified.answer.wrong_outputs),
        unchecked_outputs=list(verified.answer.unchecked_outputs),
    )
    if failure := verified.answer.failure:
        failure = failure if answers else _owning_up_to_inputs(failure, calls)
        if verified.answer.is_flaky:  # A pass on a peer would prove nothing about this device.
            return pending.failed(Step.VERIFY, failure)
        return (yield from blame(task, verified, pending, failure))
    outcome, message = Outcome.PASSED, ""
    if doubt and proves_nothing:
        outcome, message = Outcome.RAN, _unproven(doubt, calls)
    elif doubt:
        pending = pending.noting(f"A part of this check says little: {doubt.reason}.")
    elif not verified.answer.compared:
        pending, found = yield from cross_check(pair, build, pending, verified)
        if isinstance(found, Failure):
            return pending.failed(Step.VERIFY, found)
        outcome, message = Outcome.RAN, found
        if case.tolerance.accept or case.reference:
            pending = pending.noting(_ITS_OWN_REFERENCE if case.reference else _NOTHING_TO_ACCEPT)
    if case.benchmark is None:
        return pending.verdict(Step.VERIFY, outcome, message)
    if verified.answer.is_emulated:
        return pending.noting(_NOT_TIMED).verdict(Step.VERIFY, outcome, message)
    device_id = verified.device_id or ""
    return (
        yield from timed_verdict(
            pair, build, pending, execution, needs, device_id, outcome, message
        )
    )


def _unproven(doubt: Doubt, calls: Sequence[BoundCall]) -> str:
    message = f"A wrong answer might have passed: {doubt.reason}."
    if has_random_inputs(calls) and doubt.is_of_the_inputs:
        message += " No random inputs that we tried do better. Give `inputs` that suit the model."
    return message


def _owning_up_to_inputs(failure: Failure, calls: Sequence[BoundCall]) -> Failure:
    """No framework has vouched for the inputs that we made up, so they may be what is wrong."""
    ours = [call.input_types for call in calls if call.are_inputs_ours]
    if not ours or failure.outcome not in (Outcome.ERROR, Outcome.CRASH):
        return failure
    advice = (
        f"The inputs were ours: random values of {ours[0]}. Give `inputs` that fit the program."
    )
    return failure.replace(message=f"{failure.message}\n{advice}")


def _least_memory(module: Compiled, calls: Sequence[BoundCall]) -> int:
    """Its weights, inputs and outputs. What it needs in between shows only when it runs."""
    tensors = (each for call in calls for each in (*call.inputs, *(call.expect or ())))
    weights = (module.cost and module.cost.size) or 0
    return weights + sum(
        each.type.byte_size for each in tensors if not isinstance(each, IgnoredOutput)
    )
