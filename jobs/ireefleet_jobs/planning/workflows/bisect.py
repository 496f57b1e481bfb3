"""Bisection: find the first bad one in a row of toolchains, with a job for each that is tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from packaging.version import Version

from ireefleet_jobs.base.errors import RequestError, SpecError, at
from ireefleet_jobs.base.outcomes import NO_VERDICT, Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.toolchains import Toolchain, is_release
from ireefleet_jobs.planning.flow import Flow, Gather, RunJob
from ireefleet_jobs.planning.workflows import symptoms
from ireefleet_jobs.planning.workflows.workflow import Workflow
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.results.bisection import Bisection, Finding, Trial
from ireefleet_jobs.results.report import Conclusion, Report, Result
from ireefleet_jobs.spec.fields import Many, Name, Spec
from ireefleet_jobs.spec.job_spec import JobSpec, Target
from ireefleet_jobs.timing.comparison_jobs import with_versions
from ireefleet_jobs.timing.speeds import comparison_of

T = TypeVar("T")


class BisectSettings(Spec):
    good: Name
    bad: Name
    between: Many[Name] | None = None
    """In order. By default, the releases between the two."""


class BisectWorkflow(Workflow):
    row: tuple[Toolchain, ...]
    """From the good one to the bad one."""
    plain: Job
    timed: Job | None = None
    """For a job with benchmarks: each target with the bad one, timed against the good one."""
    why_untimed: str = ""

    @classmethod
    def prepare(cls, settings: Mapping[str, Any], resolver: Resolver) -> Self:
        row = _row_of(BisectSettings.of(settings), resolver)
        spec, good, bad = resolver.submission.spec, row[0].name, row[-1].name

        def resolved(changed: JobSpec) -> Job:
            return replace(resolver, submission=resolver.submission.replace(spec=changed)).job()

        resolved(_with_toolchain(spec, good))  # Its flags are checked if it is the fleet's own.
        plain = resolved(_with_toolchain(spec, bad))
        name = f"bisect {plain.name}"[:200]
        workflow = cls(name=name, priority=plain.highest_priority, row=row, plain=plain)
        if not any(program.first_benchmark for program in plain.programs):
            return workflow
        versions = {"good": {"toolchain": good}, "tested": {"toolchain": bad}}
        try:
            return workflow.replace(timed=resolved(with_versions(spec, versions)))
        except SpecError as error:  # A failure can be searched for all the same.
            return workflow.replace(why_untimed=f"A slowdown cannot be searched for: {error}")

    def files(self) -> set[Digest]:
        return {digest for toolchain in self.row for digest in toolchain.digests}

    def run(self) -> Flow[None]:
        good, bad = self.row[0], self.row[-1]
        yield _conclusion(Bisection(message=f"Trying {good.name} and {bad.name}.", trials=[]))
        old, new = yield Gather([self._try(good), self._try(bad)])
        if untested := _why_untested(good, old) or _why_untested(bad, new):
            yield untested
            return
        symptom = symptoms.first_new_failure(old, new)
        if not symptom and any(result.timing for result in new.results):
            if not self.timed:
                yield Conclusion(text=self.why_untimed, exit_status=2)
                return
            new = yield from self._try(bad, is_timed=True)
            symptom = symptoms.worst_slowdown(new)
        if not symptom:
            message = symptoms.why_no_difference(old, new, good.name, bad.name)
            yield _conclusion(Bisection(message=message, trials=[]), exit_status=1)
            return
        yield from self._search(symptom, old, new)

    def _search(self, symptom: Result, old: Report, new: Report) -> Flow[None]:
        trials, is_timed = _Trials(), symptom.comparison is not None
        passing = None if is_timed else symptoms.result_like(symptom, old)
        trials.add(self.row[0], old, "good", passing)
        trials.add(self.row[-1], new, "bad", symptom)

        def test(toolchain: Toolchain) -> Flow[Finding]:
            yield _conclusion(Bisection(message=f"Trying {toolchain.name}.", trials=trials.all))
            report = yield from self._try(toolchain, is_timed=is_timed)
            result = symptoms.result_like(symptom, report)
            trials.add(toolchain, report, finding := symptoms.judge(symptom, result), result)
            return finding

        remaining = yield from narrow(self.row, test)
        found = trials.answer([each.name for each in remaining], symptom, self.row[-1].name)
        yield _conclusion(found, exit_status=0)

    def _try(self, toolchain: Toolchain, *, is_timed: bool = False) -> Flow[Report]:
        job = self.timed if is_timed and self.timed else self.plain
        targets = tuple(
            target if is_timed and not target.against else target.with_toolchain(toolchain)
            for target in job.targets
        )
        key = f"timed {toolchain.name}" if is_timed else toolchain.name
        report: Report = yield RunJob(
            key, job.replace(name=f"bisect {toolchain.name}", targets=targets)
        )
        return report


def narrow(row: Sequence[T], test: Callable[[T], Flow[Finding]]) -> Flow[list[T]]:
    """From a good first and a bad last: the last good, those untestable after it, the first bad."""
    good, bad, untestable = 0, len(row) - 1, set()
    while untried := [index for index in range(good + 1, bad) if index not in untestable]:
        middle = untried[len(untried) // 2]
        match (yield from test(row[middle])):
            case "good":
                good = middle
            case "bad":
                bad = middle
            case "untestable":
                untestable.add(middle)
    return list(row[good : bad + 1])


class _Trials:
    def __init__(self) -> None:
        self.all: list[Trial] = []
        self._results: dict[str, Result] = {}

    def add(
        self, toolchain: Toolchain, report: Report, finding: Finding, result: Result | None
    ) -> None:
        detail = ""
        if result:
            self._results[toolchain.name] = result
            first_line = result.message.partition("\n")[0]
            detail = f"{result.outcome}: {first_line}".removesuffix(": ")
            if result.comparison:
                detail = f"{result.comparison.ratio:.2f}× the time"
        trial = Trial(toolchain=toolchain.name, job=report.job, finding=finding, detail=detail)
        self.all.append(trial)

    def answer(self, remaining: list[str], symptom: Result, bad: str) -> Bisection:
        last_good, *untestable, first_bad = remaining
        result = self._results[first_bad]
        message = f"{first_bad} is the first bad toolchain, and {last_good} the last good one."
        if untestable:
            message += f" Between them, {', '.join(untestable)} could not be tested."
        if result.cause != symptom.cause:
            message += f"\nIt fails in another way than {bad} does, so there may be a second fault."
        if passing := self._results.get(last_good):
            message += "".join(f"\nWith {last_good}: {warning}" for warning in passing.warnings)
        return Bisection(
            first_bad=first_bad,
            last_good=last_good,
            untestable=untestable,
            message=message,
            result=result,
            trials=self.all,
        )


def _row_of(settings: BisectSettings, resolver: Resolver) -> tuple[Toolchain, ...]:
    with at():
        good, bad = map(resolver.toolchain_named, (settings.good, settings.bad))
        between = [resolver.toolchain_named(name) for name in settings.between or ()]
    if good.name == bad.name:
        raise RequestError("--good and --bad are the same. Give two toolchains.")
    if settings.between is not None:
        return (good, *between, bad)
    if not (is_release(good.name) and is_release(bad.name)):
        raise RequestError("For toolchains that are not releases, list those --between them.")
    low, high = sorted(Version(each.name) for each in (good, bad))
    between = [Toolchain(name=name) for name in resolver.releases() if low < Version(name) < high]
    if Version(good.name) == high:
        between.reverse()
    return (good, *between, bad)


def _with_toolchain(spec: JobSpec, name: str) -> JobSpec:
    targets = spec.target or (Target(),)
    return spec.replace(target=tuple(each.replace(toolchain=name) for each in targets))


def _why_untested(toolchain: Toolchain, report: Report) -> Conclusion | None:
    for result in report.results:
        if result.step == Step.INSTALL or result.outcome in NO_VERDICT:
            text = f"{toolchain.name} could not be tested. {result.message}"
            return Conclusion(text=text, exit_status=3 if result.outcome in NO_VERDICT else 2)
    return None


def _conclusion(found: Bisection, exit_status: int | None = None) -> Conclusion:
    lines = [f"{t.toolchain} is {t.finding}  {t.detail}".strip() for t in found.trials]
    lines.append(found.message)
    if result := found.result:
        lines.append(f"{result.label}: {result.message or comparison_of(result)}")
        lines.append(f"For a script that repeats it: ireefleet repro {result.id}")
    details = found.model_dump(mode="json")
    return Conclusion(text="\n".join(lines), details=details, exit_status=exit_status)
