"""What other devices say of a case: whether they fail it too, and whether they agree on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import join_with_and
from ireefleet_jobs.planning.building import ModelBuild
from ireefleet_jobs.planning.flow import Barrier, BarrierStage, FindSites, Flow, Verdict
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.steps.compare import Compared, CompareRequest
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec
from ireefleet_jobs.results.report import Output

_MOST_NAMED = 4


def blame(
    task: TaskSpec, done: FinishedTask[Verified], pending: PendingResult, failure: Failure
) -> Flow[Verdict]:
    """The verdict on a failed run, once a peer has tried the same module, if there is one."""
    assert isinstance(task.request, VerifyRequest)
    on = tuple(pending.target.on.items())
    others = task.needs.replace(device_id="", other_than=done.device_id, on=on)
    others = others.replace(may_emulate=False)  # An emulator cannot show a real device to be wrong.
    is_unlisted = failure.is_programs and pending.listed_failure is not Step.VERIFY
    if not is_unlisted or not (yield FindSites(others, timeout=0)).sites:
        return pending.failed(Step.VERIFY, failure)
    peer: FinishedTask[Verified] = yield replace(
        task,
        request=task.request.replace(position=f"{task.request.position}|peer"),
        needs=others,
        limits=task.limits.replace(device_timeout=0),
        label=f"{task.label}, on a peer",
        instead=None,
    )
    pending = pending.but(task_ids=(*pending.task_ids, peer.task_id))
    if (theirs := peer.answer.failure) is None:
        word, finding = "only-here", f"It fails only here: the module works on {peer.device_id}."
        failure = failure.replace(code=Fault.FAILS_ONLY_HERE)
    elif theirs.is_programs:
        word = "everywhere"
        finding = f"It fails everywhere: {peer.device_id} gives {theirs.outcome} with the module."
    else:
        return pending.failed(Step.VERIFY, failure)
    failure = failure.replace(message=f"{failure.message}\n{finding}")
    return pending.noting(blame=word).failed(Step.VERIFY, failure)


@dataclass(frozen=True)
class _Run:
    position: str
    name: str
    outputs: tuple[Output, ...]
    conversions: tuple[tuple[str, str], ...]


def cross_check(
    pair: ProgramOnTarget, build: ModelBuild, pending: PendingResult, done: FinishedTask[Verified]
) -> Flow[tuple[PendingResult, Failure | str]]:
    """Hold a run that nothing was expected of against the case's other runs, on any target.

    Gives a failure, or else what to say of the run.
    """
    assert pending.case
    name = f"{pending.column} on {done.device_id}"
    ours = _Run(pending.position, name, done.answer.outputs, build.conversions)
    runs = sorted(
        (yield Barrier(BarrierStage.RAN, (pending.program.name, pending.case_index), ours)),
        key=lambda run: run.position,
    )
    others = [run for run in runs if run is not ours]
    if not others or not ours.outputs:
        return pending, ""
    kinds = list(dict.fromkeys(run.outputs for run in runs))
    if len(kinds) > 1:
        request = CompareRequest(
            software={},
            runs=tuple(kinds),
            tolerance=pending.case.tolerance,
            conversions=dict(each for run in runs for each in run.conversions),
        )
        compared: FinishedTask[Compared] = yield pair.task(
            request, f"{pair.program.name}/{pending.case.name}"
        )
        pending = pending.but(task_ids=(*pending.task_ids, compared.task_id))
        if failure := compared.answer.failure:
            message = f"The devices could not be compared. {failure.message}"
            return pending, failure.replace(message=message)
        groups = [
            _names([run for run in runs if kinds.index(run.outputs) in group])
            for group in compared.answer.groups
        ]
        if len(groups) > 1:
            sides = " | ".join(groups)
            message = f"The devices differ, and nothing says which is right: {sides}"
            message += f"\n{compared.answer.difference}"
            return pending, Failure.of(Fault.DISAGREEMENT, message, "the devices differ")
    return pending, f"It agrees with {_names(others)}."


def _names(runs: Sequence[_Run]) -> str:
    names = [run.name for run in runs[:_MOST_NAMED]]
    if len(runs) > _MOST_NAMED:
        names.append(f"{len(runs) - _MOST_NAMED} more")
    return join_with_and(names)
