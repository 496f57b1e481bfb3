"""The right outputs of a case that states none: from a framework, a function or another target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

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
from ireefleet_jobs.planning.redrawing import (
    FLOAT_RANGES,
    has_random_inputs,
    with_floats_from,
    with_wider_integers,
)
from ireefleet_jobs.planning.tool_limits import needs_for
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.steps.reference import Referenced, ReferenceRequest
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import JobTarget, Model
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import IgnoredOutput, StoredTensor
from ireefleet_jobs.tensors.traits import Doubt, Traits, doubt_about
from ireefleet_jobs.tensors.types import TensorType


@dataclass(frozen=True)
class Answers:
    """What a reference said to the calls of a case."""

    pending: PendingResult
    calls: Sequence[BoundCall] = ()
    """With the inputs that it answered, and with its outputs as the expected ones."""
    failure: Failure | None = None
    doubt: Doubt | None = None


_Asking = Callable[[Sequence[BoundCall]], Flow[Answers]]


def right_outputs(
    pair: ProgramOnTarget, build: ModelBuild, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers | None]:
    """Ask the case's reference. None if it has none: a target is no reference for itself."""
    assert pending.case
    stated = pending.case.reference
    ask: _Asking
    may_widen = True
    if stated and stated.function:
        ask = partial(ask_framework, pair, stated.function, pending)
    elif stated and stated.target and stated.target.name != pair.target.name:
        ask = partial(_ask_target, pair, stated.target, pending)
        # A framework refuses an index that is out of range, where a module would read garbage.
        may_widen = any(call.function.has_loop for call in calls)
    elif pair.frontend.extra:
        ask = partial(ask_framework, pair, build.model, pending)
    else:
        return None
    if any(call.expect is not None for call in calls):  # They hold for these very inputs.
        return (yield from ask(calls))
    return (yield from most_telling(ask, tuple(calls), may_widen=may_widen))


def most_telling(ask: _Asking, calls: tuple[BoundCall, ...], *, may_widen: bool) -> Flow[Answers]:
    """Draw the random inputs from one range after another, until the answer proves something."""
    wider = tuple(map(with_wider_integers, calls)) if may_widen else calls
    best = yield from ask(wider)
    if wider != calls and _leaves_room(best):
        usual = yield from ask(calls)
        if best.failure or _is_better(usual, best):
            best = usual
        else:
            calls = wider
    if not best.doubt:
        return best
    first_doubt = best.doubt.reason
    for low, high in FLOAT_RANGES:
        redrawn = tuple(with_floats_from(call, low, high) for call in calls)
        if redrawn == calls or not _leaves_room(best):
            break
        found = yield from ask(redrawn)
        if _is_better(found, best):
            has_floats = any(not each.type.dtype.is_exact for c in calls for each in c.inputs)
            how = f", with floats from [{low:g}, {high:g})" if has_floats else ""
            note = f"Its random inputs were drawn anew{how}, since on the usual ones {first_doubt}."
            best = replace(found, pending=found.pending.noting(note))
    return best


def _leaves_room(answers: Answers) -> bool:
    """Whether other inputs might give a better answer."""
    if answers.failure:
        return answers.failure.is_programs
    return bool(answers.doubt and answers.doubt.is_of_the_inputs)


def _is_better(found: Answers, best: Answers) -> bool:
    """A failure of the fleet counts as better, since it must end the search and be reported."""
    if found.failure:
        return not found.failure.is_programs
    if not found.doubt:
        return True
    return bool(best.doubt and best.doubt.is_fatal and not found.doubt.is_fatal)


def ask_framework(
    pair: ProgramOnTarget, model: Model, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers]:
    bare = tuple(call.replace(expect=None) for call in calls)
    request = ReferenceRequest(software=pair.framework, model=model, calls=bare)
    done: FinishedTask[Referenced] = yield pair.task(request, pending.label)
    if done.answer.failure:
        return Answers(pending.after(done), failure=done.answer.failure)
    return _answered(pending.after(done), calls, done.answer)


def _answered(pending: PendingResult, calls: Sequence[BoundCall], answer: Referenced) -> Answers:
    """Give each call that expects nothing the reference's outputs."""
    answered, named = [], {}
    for number, (call, outputs, traits) in enumerate(
        zip(calls, answer.outputs, answer.traits, strict=True), start=1
    ):
        if call.expect is not None:
            answered.append(call)
            continue
        answered.append(_expecting(call, outputs, traits))
        prefix = f"call {number}, " if len(calls) > 1 else ""
        for index, each in enumerate(traits):
            named[f"{prefix}output {answered[-1].function.outputs[index].name or index}"] = each
    tolerance = pending.case.tolerance if pending.case else Tolerance()
    tolerance = tolerance.under(pending.target.thresholds, is_old_tool=False)
    doubt = doubt_about(named, tolerance, are_inputs_ours=has_random_inputs(calls))
    return Answers(pending, answered, doubt=doubt)


def _expecting(
    call: BoundCall, outputs: Sequence[StoredTensor], traits: Sequence[Traits]
) -> BoundCall:
    declared = [*call.function.outputs]
    declared += [Argument()] * (len(traits) - len(declared))
    for index, each in enumerate(traits):
        declared[index] = declared[index].replace(leeway=each.leeway, selection=each.selection)
    expect = (
        IgnoredOutput() if each.undetermined else output
        for output, each in zip(outputs, traits, strict=True)
    )
    return call.replace(
        function=call.function.replace(outputs=tuple(declared)), expect=tuple(expect)
    )


def _ask_target(
    pair: ProgramOnTarget, target: JobTarget, pending: PendingResult, calls: Sequence[BoundCall]
) -> Flow[Answers]:
    """Its tasks stay out of the result's own, which a reproducer and an explanation go by."""
    theirs = PendingResult.of(pending.indices, pair.program, target).but(case=pending.case)
    bare = tuple(call.replace(expect=None) for call in calls)
    ended = yield from _run_on(pair, theirs, bare, f"{pending.position}+{pending.moves}|reference")
    if isinstance(ended, Verified):
        return _answered(pending, calls, _as_reference(ended, len(calls)))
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
        is_reference=True,
    )
    task = pair.task(request, f"{pending.label}, as the reference", needs)
    done: FinishedTask[Verified] = yield task
    return (Step.VERIFY, done.answer.failure) if done.answer.failure else done.answer


def _as_reference(verified: Verified, calls: int) -> Referenced:
    """Sort a run's outputs by their calls."""
    outputs, traits = [], []
    for number in range(1, calls + 1):
        prefix = f"call {number} " if calls > 1 else ""
        own = [
            (StoredTensor(type=TensorType.parse(output.type), digest=output.artifact), each)
            for output, each in zip(verified.outputs, verified.traits, strict=True)
            if output.name.startswith(prefix)
        ]
        outputs.append(tuple(tensor for tensor, _ in own))
        traits.append(tuple(each for _, each in own))
    return Referenced(outputs=tuple(outputs), traits=tuple(traits))
