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
from ireefleet_jobs.planning.timing import time_case
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall, Execution
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.steps.reference import Referenced, ReferenceRequest
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import Bundling
from ireefleet_jobs.tensors.sources import IgnoredOutput, RandomTensor


def ask_reference(
    pair: ProgramOnTarget, build: ModelBuild, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[FinishedTask[Referenced]]:
    bare = tuple(call.replace(expect=None) for call in calls)
    request = ReferenceRequest(software=pair.framework, model=build.model, calls=bare)
    done: FinishedTask[Referenced] = yield pair.task(request, pending.label)
    return done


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

    uses_reference = bool(pair.frontend.extra) and any(call.expect is None for call in calls)
    if uses_reference:
        referenced = yield from ask_reference(pair, build, pending, calls)
        pending = pending.after(referenced)
        if failure := referenced.answer.failure:
            return pending.failed(Step.REFERENCE, failure)
        calls = tuple(
            call.replace(expect=outputs) if call.expect is None else call
            for call, outputs in zip(calls, referenced.answer.outputs, strict=True)
        )

    if pair.job.bundling is Bundling.PREPARING:
        return pending.verdict(Step.COMPILE, Outcome.COMPILED)

    execution = Execution(
        module=build.compiled.digest,
        parameters=(*pair.program.parameters, *build.imported.parameters),
        driver=pair.program.driver or pair.target.driver,
        calls=calls,
        built=tuple(map(build.as_built, calls)),
    )
    is_random = any(isinstance(tensor, RandomTensor) for call in calls for tensor in call.inputs)
    request = VerifyRequest(
        software=pair.runtime,
        position=pending.position + "+" * pending.moves,
        execution=execution,
        tolerance=case.tolerance.under(
            pair.target.thresholds, is_old_tool=has_old_comparison(pair.target.toolchain)
        ),
        conversions=dict(build.conversions),
        keep_outputs=pair.job.keep_outputs,
        random_reference=uses_reference and is_random,
    )
    task = pair.task(request, pending.label, needs, instead)
    task = replace(task, device_memory=_least_memory(build.compiled, calls))
    verified: FinishedTask[Verified] = yield task
    pending = pending.after(verified).noting(outputs=list(verified.answer.outputs))
    if failure := verified.answer.failure:
        return (yield from blame(task, verified, pending, failure))
    outcome, message = Outcome.PASSED, ""
    if not verified.answer.compared:
        pending, found = yield from cross_check(pair, build, pending, verified)
        if isinstance(found, Failure):
            return pending.failed(Step.VERIFY, found)
        outcome, message = Outcome.RAN, found
    if case.benchmark is None:
        return pending.verdict(Step.VERIFY, outcome, message)

    timed = yield from time_case(pair, build, pending, execution, needs, verified.device_id or "")
    pending = pending.after(timed).noting(timing=timed.answer.timing)
    if failure := timed.answer.failure:
        return pending.failed(Step.BENCHMARK, failure)
    return pending.verdict(Step.BENCHMARK, outcome, message)


def _least_memory(module: Compiled, calls: Sequence[BoundCall]) -> int:
    """Its weights, inputs and outputs. What it needs in between shows only when it runs."""
    tensors = (each for call in calls for each in (*call.inputs, *(call.expect or ())))
    weights = (module.cost and module.cost.size) or 0
    return weights + sum(
        each.type.byte_size for each in tensors if not isinstance(each, IgnoredOutput)
    )
