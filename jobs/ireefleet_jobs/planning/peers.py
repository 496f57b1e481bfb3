"""What other devices say of a case: whether they fail it too, and whether they agree on it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.answers import Compared, Verified
from ireefleet_jobs.devices import join_with_and
from ireefleet_jobs.faults import Failure, Fault
from ireefleet_jobs.outcomes import Step
from ireefleet_jobs.planning.building import Build
from ireefleet_jobs.planning.flow import Find, Flow, Meet, Stage, Verdict
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.report import Output
from ireefleet_jobs.tasks import CompareRequest, Done, TaskSpec, VerifyRequest

_MOST_NAMED = 4


def blame(task: TaskSpec, done: Done[Verified], draft: Draft, failure: Failure) -> Flow[Verdict]:
    """The verdict on a failed run, once a peer has tried the same module, if there is one."""
    assert isinstance(task.request, VerifyRequest)
    on = tuple(draft.target.on.items())
    others = task.needs.replace(device_id="", other_than=done.device_id, on=on)
    is_news = failure.is_programs and draft.listed_failure is not Step.VERIFY
    if not is_news or not (yield Find(others, timeout=0)).sites:
        return draft.failed(Step.VERIFY, failure)
    peer: Done[Verified] = yield replace(
        task,
        request=task.request.replace(position=f"{task.request.position}|peer"),
        needs=others,
        limits=task.limits.replace(device_timeout=0),
        label=f"{task.label}, on a peer",
        instead=None,
    )
    draft = draft.but(task_ids=(*draft.task_ids, peer.task_id))
    if (theirs := peer.answer.failure) is None:
        word, finding = "only-here", f"It fails only here: the module works on {peer.device_id}."
        failure = failure.replace(code=Fault.FAILS_ONLY_HERE)
    elif theirs.is_programs:
        word = "everywhere"
        finding = f"It fails everywhere: {peer.device_id} gives {theirs.outcome} with the module."
    else:
        return draft.failed(Step.VERIFY, failure)
    failure = failure.replace(message=f"{failure.message}\n{finding}")
    return draft.noting(blame=word).failed(Step.VERIFY, failure)


@dataclass(frozen=True)
class _Run:
    position: str
    name: str
    outputs: tuple[Output, ...]
    conversions: tuple[tuple[str, str], ...]


def cross_check(
    pair: Pair, build: Build, draft: Draft, done: Done[Verified]
) -> Flow[tuple[Draft, Failure | str]]:
    """Hold a run that nothing was expected of against the case's other runs, on any target.

    Gives a failure, or else what to say of the run.
    """
    assert draft.case
    name = f"{draft.column} on {done.device_id}"
    ours = _Run(draft.position, name, done.answer.outputs, build.conversions)
    runs = sorted(
        (yield Meet(Stage.RAN, (draft.program.name, draft.case_index), ours)),
        key=lambda run: run.position,
    )
    others = [run for run in runs if run is not ours]
    if not others or not ours.outputs:
        return draft, ""
    kinds = list(dict.fromkeys(run.outputs for run in runs))
    if len(kinds) > 1:
        request = CompareRequest(
            software={},
            runs=tuple(kinds),
            tolerance=draft.case.tolerance,
            conversions=dict(each for run in runs for each in run.conversions),
        )
        compared: Done[Compared] = yield pair.task(
            request, f"{pair.program.name}/{draft.case.name}"
        )
        draft = draft.but(task_ids=(*draft.task_ids, compared.task_id))
        if failure := compared.answer.failure:
            message = f"The devices could not be compared. {failure.message}"
            return draft, failure.replace(message=message)
        camps = [
            _names([run for run in runs if kinds.index(run.outputs) in camp])
            for camp in compared.answer.camps
        ]
        if len(camps) > 1:
            sides = " | ".join(camps)
            message = f"The devices differ, and nothing says which is right: {sides}"
            message += f"\n{compared.answer.difference}"
            return draft, Failure.of(Fault.DISAGREEMENT, message, "the devices differ")
    return draft, f"It agrees with {_names(others)}."


def _names(runs: Sequence[_Run]) -> str:
    more = [f"{len(runs) - _MOST_NAMED} more"] * (len(runs) > _MOST_NAMED)
    return join_with_and([run.name for run in runs[:_MOST_NAMED]] + more)
