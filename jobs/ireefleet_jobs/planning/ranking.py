"""Hold back verdicts that are to be compared until all are in, and then say how each compares."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ireefleet_jobs.base.faults import Owner
from ireefleet_jobs.base.outcomes import FINE, Step
from ireefleet_jobs.planning.flow import (
    Barrier,
    BarrierStage,
    Flow,
    Fork,
    ForkCases,
    ProvisionalVerdict,
    Verdict,
)
from ireefleet_jobs.resolve.job import JobProgram, JobTarget
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.results.speed import Comparison, Speed
from ireefleet_jobs.timing.speeds import compare_times

_BY_ANOTHER_ROUTE = "This variant is not ranked, since it needed a route that others did not."


@dataclass(frozen=True)
class _Candidate:
    verdict: Verdict
    variant: str | None


def ranked(flow: Flow[None], program: JobProgram, target: JobTarget) -> Flow[None]:
    """The flow as it is, but that its verdicts and those of its forks wait for the others."""
    answer = None
    with suppress(StopIteration):
        while True:
            match effect := flow.send(answer):
                case Verdict():
                    answer = yield Fork([_rank(effect, program, target)])
                case Fork():
                    answer = yield Fork([ranked(each, program, target) for each in effect.flows])
                case ForkCases():
                    flows = (ranked(each, program, target) for each in effect.flows)
                    answer = yield replace(effect, flows=flows)
                case _:
                    answer = yield effect


def _rank(verdict: Verdict, program: JobProgram, target: JobTarget) -> Flow[None]:
    yield ProvisionalVerdict(verdict)
    ours = _Candidate(verdict, target.variant)
    candidates = yield Barrier(BarrierStage.DECIDED, target.against or target.name, ours)
    candidates = sorted(candidates, key=lambda candidate: candidate.verdict.position)
    baseline = (program.against or program.name, target.against or target.name)
    result = verdict.result
    if target.variant:
        result = _in_sweep(ours, candidates)
    elif result.timing and baseline != (program.name, target.name):
        result = _against(verdict, [candidate.verdict for candidate in candidates], baseline)
    yield replace(verdict, result=result)


def _against(ours: Verdict, verdicts: Sequence[Verdict], baseline: tuple[str, str]) -> Result:
    result, benchmark_id = ours.result, ours.result.timing and ours.result.timing.heat
    theirs = [
        each
        for each in verdicts
        if (each.result.program, each.result.target) == baseline and each.case_key == ours.case_key
    ]
    if not (timed := [each for each in theirs if each.result.timing]):
        warning = "It was not compared: {} on {} has no time for this case.".format(*baseline)
        return result.replace(warnings=[*result.warnings, warning])
    in_turns = (e for e in timed if e.result.timing and e.result.timing.heat == benchmark_id)
    nearest = next(in_turns, timed[0])
    comparison = compare_times(result, nearest.result, ours.threshold)
    if nearest.fallback != ours.fallback and nearest.source == ours.source:
        comparison = _across_routes(comparison, is_ours_further=ours.fallback > nearest.fallback)
    return result.replace(comparison=comparison)


def _across_routes(comparison: Comparison, *, is_ours_further: bool) -> Comparison:
    """A fallback's module may serve fewer shapes, so being faster does not make it the better."""
    favours_the_fallback = Speed.FASTER if is_ours_further else Speed.SLOWER
    return comparison.replace(
        verdict=Speed.INCONCLUSIVE
        if comparison.verdict is favours_the_fallback
        else comparison.verdict,
        is_unlike=True,
        note=f"The modules were built by different routes. {comparison.note}".strip(),
    )


def _is_excused(candidate: _Candidate) -> bool:
    """A case that is listed as failing says nothing against a variant. Failing to build does."""
    result = candidate.verdict.result
    return result.as_expected and result.step == Step.VERIFY


def _in_sweep(ours: _Candidate, candidates: Sequence[_Candidate]) -> Result:
    """A variant that fails any case is out. That is no surprise as long as another stays in."""
    verdict, result = ours.verdict, ours.verdict.result
    dropped = {
        r.variant for r in candidates if r.verdict.result.outcome not in FINE and not _is_excused(r)
    }
    staying = [candidate.verdict for candidate in candidates if candidate.variant not in dropped]
    if ours.variant in dropped:
        if result.owner is Owner.PROGRAM:
            return result.replace(as_expected=result.as_expected or bool(staying))
        warning = "This variant is out of the sweep, since it failed another case."
        return (
            result.replace(warnings=[*result.warnings, warning])
            if result.outcome in FINE
            else result
        )
    if not result.timing:
        return result
    timed = [
        each
        for each in staying
        if each.result.timing and (each.case_key, each.site) == (verdict.case_key, verdict.site)
    ]
    # A module that is pinned to one shape would beat one that serves them all.
    earliest_route = min(each.fallback for each in timed)
    if verdict.fallback != earliest_route:
        return result.replace(warnings=[*result.warnings, _BY_ANOTHER_ROUTE])
    field = [each.result for each in timed if each.fallback == earliest_route]
    winner, *others = sorted(field, key=lambda each: each.timing.median_ms if each.timing else 0)
    if result is not winner:
        return result.replace(comparison=compare_times(result, winner, verdict.threshold))
    runner_up = next((each for each in others if each.artifact != result.artifact), None)
    margin = runner_up and compare_times(result, runner_up, verdict.threshold)
    return result.replace(is_winner=True, comparison=margin)
