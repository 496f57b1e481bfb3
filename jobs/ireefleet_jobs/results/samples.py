"""How far IREE and the reference agree on each program's samples."""

from collections.abc import Iterable, Sequence

from ireefleet_jobs.base.outcomes import Outcome, Step, is_failure
from ireefleet_jobs.results.report import Result, SampleSummary

_MOST_WORST = 5


def summarise_samples(results: Iterable[Result]) -> list[SampleSummary]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        if result.sample:
            groups.setdefault((result.program, result.stated_column), []).append(result)
    return [_summary(program, target, group) for (program, target), group in groups.items()]


def _summary(program: str, target: str, results: Sequence[Result]) -> SampleSummary:
    judged = list(filter(_is_judged, results))
    agreeing = sum(map(_agrees, judged))
    return SampleSummary(
        program=program,
        target=target,
        samples=len(results),
        judged=len(judged),
        agreeing=agreeing,
        agreement=agreeing / len(judged) if judged else None,
        by_answers=any(each.answer for each in judged),
        worst=[each.id for each in sorted(judged, key=_closeness)[:_MOST_WORST]],
    )


def _is_judged(result: Result) -> bool:
    """A sample on which the module crashed is judged too, and does not agree."""
    has_failed = is_failure(result.outcome) and Step(result.step).reaches(Step.VERIFY)
    return has_failed or result.outcome == Outcome.PASSED


def _agrees(result: Result) -> bool:
    if result.answer:
        return result.answer.agrees
    return result.outcome == Outcome.PASSED or result.step == Step.BENCHMARK


def _closeness(result: Result) -> tuple[bool, bool, float]:
    cosine = result.metrics.cosine if result.metrics else None
    return _agrees(result), not is_failure(result.outcome), -1 if cosine is None else cosine
