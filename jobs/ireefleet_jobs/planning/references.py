"""The right outputs of a case that states none: from a framework, a function or another target."""

from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.planning.building import (
    ModelBuild,
    compile_for,
    has_fallback,
    import_stock,
    try_fallbacks,
)
from ireefleet_jobs.planning.choosing_software import choose_software
from ireefleet_jobs.planning.flow import FindSites, Flow, FoundSites
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.tool_limits import needs_for
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.steps.reference import Referenced, ReferenceRequest
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import JobTarget, Model
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.sources import StoredTensor
from ireefleet_jobs.tensors.types import TensorType


@dataclass(frozen=True)
class Answers:
    pending: PendingResult
    outputs: Sequence[tuple[StoredTensor, ...]] = ()
    """For each call."""
    failure: Failure | None = None


def right_outputs(
    pair: ProgramOnTarget, build: ModelBuild, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers | None]:
    """None if nothing can say. A target is no reference for itself."""
    assert pending.case
    stated = pending.case.reference
    if stated and stated.function:
        return (yield from ask_framework(pair, stated.function, pending, calls))
    if stated and stated.target and stated.target.name != pair.target.name:
        return (yield from _ask_target(pair, stated.target, pending, calls))
    if pair.frontend.extra:
        return (yield from ask_framework(pair, build.model, pending, calls))
    return None


def ask_framework(
    pair: ProgramOnTarget, model: Model, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers]:
    bare = tuple(call.replace(expect=None) for call in calls)
    request = ReferenceRequest(software=pair.framework, model=model, calls=bare)
    done: FinishedTask[Referenced] = yield pair.task(request, pending.label)
    return Answers(pending.after(done), done.answer.outputs, done.answer.failure)


def _ask_target(
    pair: ProgramOnTarget, target: JobTarget, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers]:
    """Its tasks stay out of the result's own, which a reproducer and an explanation go by."""
    theirs = PendingResult.of(pending.indices, pair.program, target).but(case=pending.case)
    bare = tuple(call.replace(expect=None) for call in calls)
    ended = yield from _run_on(pair, theirs, bare, f"{pending.position}+{pending.moves}|reference")
    if isinstance(ended, Verified):
        outputs = [_outputs_of(ended.outputs, index, len(calls)) for index in range(len(calls))]
        return Answers(pending, outputs)
    step, failure = ended
    message = f"The reference, {target.name}, gives {failure.outcome} at {step}.\n{failure.message}"
    code = Fault.REFUSED if failure.is_programs else failure.code
    return Answers(pending, failure=Failure.of(code, message))


def _run_on(
    own: ProgramOnTarget, pending: PendingResult, calls: tuple[BoundCall, ...], position: str
) -> Flow[Verified | tuple[Step, Failure]]:
    pair = yield from choose_software(own.job, own.program, pending.target)
    if isinstance(pair, tuple):
        return pair
    timeout, compile_target = (
        pair.program.limits.device_timeout,
        pair.compile_target_for(pair.target),
    )
    found: FoundSites = yield FindSites(pair.needs_of(Compiled()), timeout)
    if found.lack:
        return Step.VERIFY, found.lack
    device = None if compile_target.arch else found.devices[0]
    build = yield from import_stock(pair, pending)
    if pair.frontend.name == "vmfb":
        build = build.as_ready_module()
    elif not build.failure:
        build = yield from compile_for(pair, build, compile_target, device)
    if has_fallback(pair, build):
        build = yield from try_fallbacks(pair, build, calls, compile_target, device)
    if build.failure:
        return build.step, build.failure
    assert build.compiled
    if isinstance(
        needs := (yield from needs_for(pair, calls, pair.needs_of(build.compiled))), Failure
    ):
        return Step.VERIFY, needs
    request = VerifyRequest(
        software=pair.runtime,
        position=position,
        execution=build.execution_of(pair, calls),
        tolerance=Tolerance(),
        conversions=dict(build.conversions),
        keep_outputs=True,
        random_reference=False,
    )
    task = pair.task(request, f"{pending.label}, as the reference", needs)
    done: FinishedTask[Verified] = yield task
    return (Step.VERIFY, done.answer.failure) if done.answer.failure else done.answer


def _outputs_of(outputs: Sequence[Output], index: int, calls: int) -> tuple[StoredTensor, ...]:
    prefix = f"call {index + 1} " if calls > 1 else ""
    return tuple(
        StoredTensor(type=TensorType.parse(each.type), digest=each.artifact)
        for each in outputs
        if each.name.startswith(prefix)
    )
