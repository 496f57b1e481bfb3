"""Bisection as a series of jobs, each with another toolchain."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ireefleet.reports.wording import comparison_of
from ireefleet.submission.sources import Adjust, Source
from ireefleet_jobs.base.errors import RequestError, UnavailableError, at
from ireefleet_jobs.base.outcomes import FINE, NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.iree.toolchains import is_release, release_named, release_order
from ireefleet_jobs.results.bisection import Bisection, Finding, Trial, narrow
from ireefleet_jobs.results.report import Report, Result, Speed
from ireefleet_jobs.spec.job_spec import JobSpec, Target
from ireefleet_jobs.timing.comparison_jobs import with_versions

if TYPE_CHECKING:
    from ireefleet.client.fleet import Fleet


class Bisector:
    def __init__(
        self,
        fleet: "Fleet",
        sources: Sequence[Source],
        options: Mapping[str, Any],
        on_trial: Callable[[Trial], None] | None,
    ) -> None:
        self._fleet, self._sources, self._options = fleet, sources, options
        self._on_trial = on_trial or (lambda _: None)
        self._trials: list[Trial] = []
        self._results: dict[str, Result] = {}

    def search(self, good: str, bad: str, between: Sequence[str] | None) -> Bisection:
        row = self._row(good, bad, between)
        good, bad = row[0], row[-1]
        old, new = self._run(good), self._run(bad)
        for toolchain, report in ((good, old), (bad, new)):
            _require_tested(toolchain, report)
        broken = (r for r in new.results if _is_fault(r) and _judge(r, old)[0] == "good")
        symptom, baseline = next(broken, None), None
        if not symptom and any(result.timing for result in new.results):
            new = self._run(bad, baseline := good)
            slower = [
                r for r in new.results if r.comparison and r.comparison.verdict is Speed.SLOWER
            ]
            symptom = max(slower, key=_ratio, default=None)
        if not symptom:
            return Bisection(message=_why_no_difference(old, new, good, bad), trials=[])
        self._note(good, old.job, "good", None if baseline else _judge(symptom, old)[1])
        self._note(bad, new.job, "bad", symptom)

        def test(toolchain: str) -> Finding:
            report = self._run(toolchain, baseline)
            return self._note(toolchain, report.job, *_judge(symptom, report))

        last_good, *untestable, first_bad = narrow(row, test)
        result = self._results[first_bad]
        message = f"{first_bad} is the first bad toolchain, and {last_good} the last good one."
        if untestable:
            message += f" Between them, {', '.join(untestable)} could not be tested."
        if result.cause != symptom.cause:
            message += f"\nIt fails in another way than {bad} does, so there may be a second fault."
        passing = self._results.get(last_good)
        message += "".join(
            f"\nWith {last_good}: {w}" for w in (passing.warnings if passing else ())
        )
        return Bisection(
            first_bad=first_bad,
            last_good=last_good,
            untestable=untestable,
            message=message,
            result=result,
            trials=self._trials,
        )

    def _row(self, good: str, bad: str, between: Sequence[str] | None) -> list[str]:
        with at():
            good, bad = (release_named(name) if is_release(name) else name for name in (good, bad))
        if good == bad:
            raise RequestError("--good and --bad are the same. Give two toolchains.")
        if between is None and not (is_release(good) and is_release(bad)):
            raise RequestError("For toolchains that are not releases, list those --between them.")
        if between is None:
            low, high = sorted(map(release_order, (good, bad)))
            between = [each for each in self._fleet.releases() if low < release_order(each) < high]
            between = between[:: 1 if release_order(good) == low else -1]
        return [good, *between, bad]

    def _run(self, toolchain: str, baseline: str | None = None) -> Report:
        def adjust(spec: JobSpec) -> JobSpec:
            own: Adjust | None = self._options.get("adjust")
            spec = (own(spec) if own else spec).replace(name=f"bisect {toolchain}")
            if baseline:
                return with_versions(
                    spec, {"good": {"toolchain": baseline}, "tested": {"toolchain": toolchain}}
                )
            targets = spec.target or (Target(),)
            return spec.replace(target=tuple(each.replace(toolchain=toolchain) for each in targets))

        job = self._fleet.submit(*self._sources, **{**self._options, "adjust": adjust})
        try:
            return job.wait()
        except KeyboardInterrupt:
            job.cancel()
            raise

    def _note(self, toolchain: str, job: str, finding: Finding, result: Result | None) -> Finding:
        detail = ""
        if result:
            self._results[toolchain] = result
            detail = f"{result.outcome}: {result.message.partition(chr(10))[0]}".removesuffix(": ")
            if result.comparison:
                detail = f"{result.comparison.ratio:.2f}× the time"
        self._trials.append(Trial(toolchain=toolchain, job=job, finding=finding, detail=detail))
        self._on_trial(self._trials[-1])
        return finding


def _require_tested(toolchain: str, report: Report) -> None:
    for result in report.results:
        if result.step == Step.INSTALL or result.outcome in NO_VERDICT:
            error = UnavailableError if result.outcome in NO_VERDICT else RequestError
            raise error(f"{toolchain} could not be tested. {result.message}")


def _is_fault(result: Result) -> bool:
    return is_failure(result.outcome) and result.step != Step.INSTALL


def _ratio(result: Result) -> float:
    return result.comparison.ratio if result.comparison else 1


def _judge(symptom: Result, report: Report) -> tuple[Finding, Result | None]:
    """A toolchain that fails earlier than the symptom shows cannot say whether it has it."""
    same = [
        each
        for each in report.results
        if (each.program, each.column) == (symptom.program, symptom.column)
        and (each.case == symptom.case or None in (each.case, symptom.case))
    ]
    if not same:
        return "untestable", None
    result = min(same, key=lambda each: each.outcome in FINE)
    if symptom.comparison:
        if not result.comparison:
            return "untestable", result
        is_nearer_to_bad = math.log(_ratio(result)) > math.log(_ratio(symptom)) / 2
        verdict = result.comparison.verdict
        is_bad = verdict is Speed.SLOWER or (verdict is Speed.INCONCLUSIVE and is_nearer_to_bad)
        return "bad" if is_bad else "good", result
    order = list(Step)
    if result.outcome in FINE or (
        _is_fault(result) and order.index(Step(result.step)) > order.index(Step(symptom.step))
    ):
        return "good", result
    return "bad" if (result.outcome, result.step) == (
        symptom.outcome,
        symptom.step,
    ) else "untestable", result


def _why_no_difference(old: Report, new: Report, good: str, bad: str) -> str:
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
    if any(result.outcome == Outcome.RAN for result in new.results) and not any(
        r.timing for r in new.results
    ):
        return f"{bad} runs too, but nothing says what is right. Give --expect, or --benchmark."
    if any(result.timing for result in new.results):
        return f"{bad} passes too, and is not slower than {good}. There is nothing to search for."
    return f"{bad} passes too. To search for a slowdown, add --benchmark."
