"""For a bisection: what differs between its two ends, and whether another toolchain shows that."""

import math

from ireefleet_jobs.base.outcomes import FINE, Outcome, Step, is_failure
from ireefleet_jobs.results.bisection import Finding
from ireefleet_jobs.results.report import Report, Result
from ireefleet_jobs.results.speed import Speed
from ireefleet_jobs.timing.speeds import comparison_of


def first_new_failure(old: Report, new: Report) -> Result | None:
    for result in filter(_is_fault, new.results):
        if judge(result, result_like(result, old)) == "good":
            return result
    return None


def worst_slowdown(report: Report) -> Result | None:
    slower = [r for r in report.results if r.comparison and r.comparison.verdict is Speed.SLOWER]
    return max(slower, key=_ratio, default=None)


def result_like(symptom: Result, report: Report) -> Result | None:
    """That of the same case on the same target. Of several, one that failed."""
    same = [
        each
        for each in report.results
        if (each.program, each.column) == (symptom.program, symptom.column)
        and (each.case == symptom.case or None in (each.case, symptom.case))
    ]
    return min(same, key=lambda each: each.outcome in FINE, default=None)


def judge(symptom: Result, result: Result | None) -> Finding:
    """A toolchain that fails earlier than the symptom shows cannot say whether it has it."""
    if result is None:
        return "untestable"
    if symptom.comparison:
        return _judge_speed(symptom, result)
    if result.outcome in FINE:
        return "good"
    if _is_fault(result) and not Step(symptom.step).reaches(Step(result.step)):
        return "good"
    if (result.outcome, result.step) == (symptom.outcome, symptom.step):
        return "bad"
    return "untestable"


def why_no_difference(old: Report, new: Report, good: str, bad: str) -> str:
    for toolchain, report in ((good, old), (bad, new)):
        for result in report.results:
            if result.outcome not in FINE:
                advice = "Take another --good." if report is old and _is_fault(result) else ""
                said = f"{result.label} gives {result.outcome} at {result.step}. {advice}".strip()
                return f"Nothing breaks in between. With {toolchain}, {said}\n{result.message}"
    for result in new.results:
        if result.comparison and result.comparison.verdict is Speed.INCONCLUSIVE:
            return (
                f"Whether {bad} is slower is {comparison_of(result)}. Raise --time, or use a "
                "quieter machine."
            )
    if any(result.timing for result in new.results):
        return f"{bad} passes too, and is not slower than {good}. There is nothing to search for."
    if any(result.outcome == Outcome.RAN for result in new.results):
        return f"{bad} runs too, but nothing says what is right. Give --expect, or --benchmark."
    return f"{bad} passes too. To search for a slowdown, add --benchmark."


def _judge_speed(symptom: Result, result: Result) -> Finding:
    if not result.comparison:
        return "untestable"
    is_nearer_to_bad = math.log(_ratio(result)) > math.log(_ratio(symptom)) / 2
    verdict = result.comparison.verdict
    is_bad = verdict is Speed.SLOWER or (verdict is Speed.INCONCLUSIVE and is_nearer_to_bad)
    return "bad" if is_bad else "good"


def _is_fault(result: Result) -> bool:
    return is_failure(result.outcome) and result.step != Step.INSTALL


def _ratio(result: Result) -> float:
    return result.comparison.ratio if result.comparison else 1
