"""Time a case that has verified: alone, or in turns with those it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.planning.building import ModelBuild
from ireefleet_jobs.planning.flow import Barrier, BarrierStage, FindSites, Flow
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import Execution
from ireefleet_jobs.protocol.steps.benchmark import (
    BenchmarkCandidate,
    Benchmarked,
    BenchmarkRequest,
    Timed,
)
from ireefleet_jobs.protocol.tasks import FinishedTask

_LARGEST_GROUP = 16
"""Each entry is a process with its module loaded."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    pair: ProgramOnTarget
    build: ModelBuild
    pending: PendingResult
    entry: BenchmarkCandidate
    needs: Needs
    """Narrowed to the device that verified it."""
    fits: frozenset[str] = frozenset()

    @property
    def identity(self) -> object:
        """In a sweep, variants that gave one module are timed once."""
        return self.entry.model_dump_json() if self.pair.target.variant else self.pending.position


def time_case(
    pair: ProgramOnTarget,
    build: ModelBuild,
    pending: PendingResult,
    execution: Execution,
    needs: Needs,
    device_id: str,
) -> Flow[FinishedTask[Timed]]:
    calls = tuple(call.replace(expect=None) for call in execution.calls)
    assert pending.case and pending.case.benchmark
    method = pending.case.benchmark.model_dump(include={"threads", "mode"})
    entry = BenchmarkCandidate(
        execution=execution.replace(calls=calls), toolchain=pair.on_demand, **method
    )
    ours = _Candidate(
        pair, build, pending, entry, needs.replace(device_id=device_id, alone="device")
    )
    group = [ours]
    if pair.job.is_compared(pair.program, pair.target):
        ours = replace(
            ours, fits=frozenset(d.id for d in (yield FindSites(needs, timeout=0)).devices)
        )
        place = (pending.case_key, pair.target.against or pair.target.name)
        group = next(
            each
            for each in _groups((yield Barrier(BarrierStage.TO_BE_TIMED, place, ours)))
            if ours in each
        )
    entries = {each.identity: each.entry for each in group}
    benchmarked = yield from _time_together(group, tuple(entries.values()))
    timed = Timed(failure=benchmarked.answer.failure)
    if not benchmarked.answer.failure:
        timed = benchmarked.answer.entries[list(entries).index(ours.identity)]
    timed = timed.replace(warnings=(*timed.warnings, *benchmarked.answer.warnings))
    return FinishedTask(benchmarked.task_id, timed, benchmarked.node, benchmarked.device_id)


def _groups(candidates: Sequence[_Candidate]) -> list[list[_Candidate]]:
    groups: list[list[_Candidate]] = []
    for candidate in sorted(candidates, key=lambda each: each.pending.position):
        open_to_it = (
            group
            for group in groups
            if group[0].needs.device_id in candidate.fits
            and len({each.identity for each in (*group, candidate)}) <= _LARGEST_GROUP
            and all(each.pending.indices != candidate.pending.indices for each in group)
        )
        if group := next(open_to_it, None):
            group.append(candidate)
        else:
            groups.append([candidate])
    return groups


def _time_together(
    group: Sequence[_Candidate], entries: tuple[BenchmarkCandidate, ...]
) -> Flow[FinishedTask[Benchmarked]]:
    """Every candidate asks for this very task, so it runs once."""
    first = group[0]
    pair, alone, case = first.pair, first.needs, first.pending.case
    assert case and case.benchmark
    # With the framework beside it, where that node has it.
    both = alone.replace(software=(*alone.software, *pair.framework.items()), alone="node")
    has_one_model = pair.frontend.extra and len({each.pair.program.name for each in group}) == 1
    beside = False
    if has_one_model and not pair.job.bundling:  # On a board, it would be on other hardware.
        beside = any(not d.is_attached for d in (yield FindSites(both, timeout=0)).devices)
    request = BenchmarkRequest(
        software=pair.runtime,
        position=first.pending.position + "+" * first.pending.moves,
        entries=entries,
        settings=case.benchmark,
        reference=first.build.model if beside else None,
    )
    label = first.pending.label + (f" and {len(group) - 1} more" if len(group) > 1 else "")
    done: FinishedTask[Benchmarked] = yield pair.task(request, label, both if beside else alone)
    return done
