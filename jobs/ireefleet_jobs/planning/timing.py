"""Time a case that has verified: alone, or in turns with those it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.planning.building import ModelBuild
from ireefleet_jobs.planning.flow import (
    Barrier,
    BarrierStage,
    FindSites,
    Flow,
    ProvisionalVerdict,
    Verdict,
)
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
from ireefleet_jobs.results.report import Timing
from ireefleet_jobs.results.speed import Speed
from ireefleet_jobs.timing.speeds import is_over, speed_of
from ireefleet_jobs.timing.statistics import paired_ratio

_LARGEST_GROUP = 16
"""Each entry is a process with its module loaded."""
_ENDED_FIRST = "It was not timed, since its job ended first."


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


def timed_verdict(
    pair: ProgramOnTarget,
    build: ModelBuild,
    pending: PendingResult,
    execution: Execution,
    needs: Needs,
    device_id: str,
    outcome: Outcome,
    message: str,
) -> Flow[Verdict]:
    """Time a case that verified with this outcome and message, and hold it to its golden time."""
    yield ProvisionalVerdict(pending.noting(_ENDED_FIRST).verdict(Step.VERIFY, outcome, message))
    timed = yield from _time_case(pair, build, pending, execution, needs, device_id)
    timing = timed.answer.timing
    pending = pending.after(timed).noting(timing=timing)
    if failure := timed.answer.failure or _over_golden_time(pair, timing):
        return pending.failed(Step.BENCHMARK, failure)
    return pending.verdict(Step.BENCHMARK, outcome, message)


def _golden_ms(pair: ProgramOnTarget) -> float | None:
    seconds = pair.program.golden_times.get(pair.target.name)
    return None if seconds is None else 1000 * seconds


def _over_golden_time(pair: ProgramOnTarget, timing: Timing | None) -> Failure | None:
    limit = _golden_ms(pair)
    if timing is None or limit is None or not is_over(timing, limit):
        return None
    return Failure.of(
        Fault.OVER_LIMIT,
        f"It takes {timing.median_ms:.3g} ms ({timing.ci_low_ms:.3g} to {timing.ci_high_ms:.3g}), "
        f"where its golden time allows {limit:.3g} ms.",
        "slower than its golden time",
    )


def _time_case(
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
    """Every candidate asks for these very tasks, so each runs once."""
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
    if not _needs_a_second_run(group, done.answer):
        return done
    unprofiled = case.benchmark.replace(profile=False, dispatches=False)
    request = request.replace(
        position=f"{request.position} again", settings=unprofiled, reference=None
    )
    again: FinishedTask[Benchmarked] = yield pair.task(request, f"{label}, again", alone)
    return replace(done, answer=_with_second_run(done.answer, again.answer))


def _needs_a_second_run(group: Sequence[_Candidate], first: Benchmarked) -> bool:
    """Whether a run was noisy, and yet would decide a comparison or fail a golden time."""
    timings = [entry.timing for entry in first.entries if entry.timing]
    if not any(timing.is_noisy for timing in timings):
        return False
    by_identity = dict(
        zip(dict.fromkeys(each.identity for each in group), first.entries, strict=True)
    )
    for each in group:
        limit = _golden_ms(each.pair)
        timing = by_identity[each.identity].timing
        if timing and limit is not None and timing.ci_low_ms > limit:
            return True
    pair, case = group[0].pair, group[0].pending.case
    assert case and case.benchmark
    if len(group) == 1:  # What it is compared with is timed on another device.
        return pair.job.is_compared(pair.program, pair.target)
    ratios = (
        paired_ratio(one.samples_ms, other.samples_ms) for one, other in combinations(timings, 2)
    )
    threshold = case.benchmark.threshold
    return any(speed_of(ratio, threshold) is not Speed.INCONCLUSIVE for ratio in ratios)


def _with_second_run(first: Benchmarked, second: Benchmarked) -> Benchmarked:
    """Add the second run's samples to each timing. What failed in either run has failed."""
    if second.failure:
        return second
    entries = []
    for earlier, later in zip(first.entries, second.entries, strict=True):
        if earlier.timing and later.timing:
            timing = earlier.timing.replace(second_samples_ms=later.timing.samples_ms)
            entries.append(earlier.replace(timing=timing))
        else:
            entries.append(earlier if earlier.failure else later)
    return first.replace(entries=tuple(entries))
