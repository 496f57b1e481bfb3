"""The one diff of two jobs, which the command, Python, the route and the pages all show."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, is_failure
from ireefleet_jobs.base.units import show_duration
from ireefleet_jobs.changes.verdicts import (
    CannotTell,
    Changed,
    CostComparison,
    compare_verdicts,
    is_unexpected_failure,
    verdict_words,
)
from ireefleet_jobs.results.changes import (
    ADDED_FAILING,
    Change,
    ChangeKind,
    Comparison,
    Diff,
    Difference,
    DiffSide,
    KnownFailure,
    Onset,
    Speed,
    TimedCase,
    Unchecked,
)
from ireefleet_jobs.results.pairing import Pair, has_no_case_name, pair_reports
from ireefleet_jobs.results.report import JobState, Report, Result
from ireefleet_jobs.results.setup import Setup, TargetSetup
from ireefleet_jobs.timing.speeds import Estimate, compare_separate_runs, is_same_code, speed_of

THRESHOLD = 0.05
_RANKS = {kind: rank for rank, kind in enumerate(ChangeKind)}
_Both = tuple[Result, Result]
_MOST_NAMED = 8


def diff_reports(
    before: Report, after: Report, threshold: float = THRESHOLD, retimed: Report | None = None
) -> Diff:
    """`retimed` is the report of a job that timed the two in turns. Its times count first."""
    for report in (before, after):
        if report.conclusion:
            raise RequestError(
                f"Job {report.job} ({report.name}) has a conclusion, and no results to compare. "
                "Give a job that ran programs."
            )
    pairs = pair_reports(before, after)
    found = _Findings(before.job, threshold, retimed)
    for pair in pairs:
        if not (pair.before or before.state.is_finished):
            found.add(pair, CannotTell("The earlier job has not come to it yet.", False))
        elif not (pair.after or after.state.is_finished):
            found.add(pair, CannotTell("The later job has not come to it yet.", False))
        else:
            found.compare(pair)
    both = [(old, new) for old, new, _ in pairs if old and new]
    earlier_cases = sum(bool(old and old.outcome != Outcome.SKIPPED) for old, _, _ in pairs)
    removed = sum(change.kind is ChangeKind.REMOVED for change in found.changes)
    return Diff(
        before=before.job,
        after=after.job,
        before_job=_side(before),
        after_job=_side(after),
        compared=len(both),
        still_failing=len(found.known),
        known=sorted(found.known, key=lambda each: each.since.jobs),
        is_mostly_removed=removed > earlier_cases / 2,
        measured=sorted(found.costs.measured),
        outputs_not_kept=sum(
            _may_differ(old, new) and not (_has_outputs(before, old) and _has_outputs(after, new))
            for old, new in both
        ),
        changes=_by_urgency(found.changes),
        differences=differences(before.setup, after.setup, both),
        unchecked=sorted(found.unchecked, key=lambda each: not each.may_hide_a_change),
        times=found.times,
        retimed_by=None if retimed is None else retimed.job,
        notes=[*_notes(before), *_notes(after), *_other_names(both)],
    )


class _Findings:
    def __init__(self, earlier_job: str, threshold: float, retimed: Report | None) -> None:
        self.changes: list[Change] = []
        self.unchecked: list[Unchecked] = []
        self.times: list[TimedCase] = []
        self.known: list[KnownFailure] = []
        self.costs = CostComparison()
        self._earlier_job = earlier_job
        self._threshold = threshold
        self._modules: set[tuple[str | None, ...]] = set()
        self._retimed: dict[tuple[str | None, ...], list[Result]] = {}
        for result in () if retimed is None else retimed.results:
            self._retimed.setdefault(_names(result), []).append(result)

    def compare(self, pair: Pair) -> None:
        old, new, _ = pair
        if finding := compare_verdicts(old, new):
            self.add(pair, finding)
        elif old and new and is_failure(new.standing):
            since = _earlier_onset(old.failing_since or Onset(job=self._earlier_job), new)
            self.known.append(
                KnownFailure(**_place(pair), now=verdict_words(new), cause=new.cause, since=since)
            )
        if old and new:
            self._compare_costs(pair, old, new)
            self._compare_times(pair, old, new)

    def add(self, pair: Pair, finding: Changed | CannotTell) -> None:
        old, new, _ = pair
        if isinstance(finding, CannotTell):
            self.unchecked.append(Unchecked(**_place(pair), **finding._asdict()))
            return
        change = Change(
            **_place(pair),
            **finding._asdict(),
            was=verdict_words(old) if old else None,
            now=verdict_words(new) if new else None,
            cause=new.cause if new else None,
            is_unexpected_failure=bool(new and is_unexpected_failure(new)),
        )
        self.changes.append(change)

    def _compare_costs(self, pair: Pair, old: Result, new: Result) -> None:
        """Compare what two modules cost, once for each module however many cases run it."""
        findings: list[Changed] = []
        modules = (new.program, new.stated_column, old.artifact, new.artifact)
        if old.compile and new.compile and all(modules) and modules not in self._modules:
            self._modules.add(modules)
            findings += self.costs.of_compiles(old.compile, new.compile)
        if old.run and new.run:
            findings += self.costs.of_runs(old.run, new.run)
        for finding in findings:
            self.add(pair, finding)

    def _compare_times(self, pair: Pair, old: Result, new: Result) -> None:
        again = self._retimed.get(_names(new), [])
        in_turns = min(again, key=lambda each: each.device_id != new.device_id, default=None)
        self._compare_time(pair, old, new, in_turns)
        in_turns = in_turns and in_turns.at_first_token
        if in_turns and in_turns.comparison:
            self._compare_time(pair, old, new, in_turns)
        elif old.at_first_token and new.at_first_token:
            self._compare_time(pair, old.at_first_token, new.at_first_token, None)

    def _compare_time(self, pair: Pair, old: Result, new: Result, in_turns: Result | None) -> None:
        if in_turns and in_turns.comparison:
            comparison, timing = in_turns.comparison, in_turns.timing
            ratio = Estimate(comparison.ratio, comparison.ci_low, comparison.ci_high)
            verdict = speed_of(ratio, self._threshold)  # That job may have had another one.
            comparison = comparison.replace(
                verdict=Speed.INCONCLUSIVE if comparison.is_unlike else verdict
            )
        else:
            if in_turns and not is_failure(new.standing):
                why = in_turns.summary or " ".join(in_turns.warnings)
                detail = f"It could not be timed again ({verdict_words(in_turns)}). {why}"
                self.add(pair, CannotTell(detail.strip(), True))
            if not (old.timing and new.timing):
                return
            comparison, timing = compare_separate_runs(new, old, self._threshold), new.timing
        assert timing
        comparison = comparison.replace(against=old.label, first_token=None)
        # Of turns, only the ratio is comparable, so the earlier time is taken from it.
        was, now = timing.median_ms / comparison.ratio, timing.median_ms
        is_ruled_out = comparison.interleaved and comparison.ci_high < 1 + self._threshold
        is_open = comparison.verdict is Speed.INCONCLUSIVE and not is_ruled_out
        self.times.append(
            TimedCase(
                **_place(pair),
                before_ms=was,
                after_ms=now,
                comparison=comparison,
                may_be_slower=is_open and not is_same_code(old, new),
                part=timing.part,
            )
        )
        if comparison.verdict in (Speed.SLOWER, Speed.FASTER):
            times = f"was {show_duration(was / 1e3)}, now {show_duration(now / 1e3)}"
            detail = f"{timing.part} {times}: {ratio_words(comparison)}".lstrip()
            self.add(pair, Changed(ChangeKind(comparison.verdict.value), detail))


def _earlier_onset(of_old: Onset, new: Result) -> Onset:
    """A branch's own line may have more jobs than its baseline's, and yet begin later."""
    of_old, of_new = of_old.replace(jobs=of_old.jobs + 1), new.failing_since
    if of_new and of_new.at and of_old.at and of_new.job != of_old.job:
        return of_new if of_new.at < of_old.at else of_old
    return of_new if of_new and of_new.jobs >= of_old.jobs else of_old


def _may_differ(old: Result, new: Result) -> bool:
    """Whether both gave outputs, from other code or on other inputs."""
    is_same = is_same_code(old, new) and old.fingerprint == new.fingerprint
    return old.outcome == new.outcome == Outcome.PASSED and not is_same


def _has_outputs(report: Report, result: Result) -> bool:
    """Whether it has all that it gave. A function that only checks itself gives none."""
    setup = report.setup.programs.get(result.program) if report.setup else None
    return bool(result.outputs or (setup and setup.keeps_outputs))


def ratio_words(comparison: Comparison) -> str:
    how = "timed in turns" if comparison.interleaved else "from separate runs"
    interval = f"{comparison.ci_low:.2f} to {comparison.ci_high:.2f}"
    return f"{comparison.ratio:.2f}× the time ({interval}, {how})"


def _names(result: Result) -> tuple[str | None, ...]:
    return result.program, result.case, result.stated_column


def _place(pair: Pair) -> dict[str, Any]:
    old, new, is_spread = pair
    named = new or old
    assert named
    return {
        "program": named.program,
        "case": old.case if old and old.case and has_no_case_name(named) else named.case,
        "target": named.stated_column,
        "device_id": (named.device_id or (old and old.device_id)) if is_spread else None,
        "before": old and old.id,
        "after": new and new.id,
    }


def _by_urgency(changes: list[Change]) -> list[Change]:
    """Sort changes by kind, then unexpected failures first, then the commonest cause first."""
    sizes = Counter((each.kind, each.now, each.cause) for each in changes)

    def urgency(each: Change) -> tuple[int, int, str, str, bool]:
        size = sizes[each.kind, each.now, each.cause] if each.cause else 0
        cause = (each.now or "", each.cause) if each.cause else ("", "")
        return _RANKS[each.kind], -size, *cause, not each.is_unexpected_failure

    return sorted(changes, key=urgency)


def _side(report: Report) -> DiffSide:
    return DiffSide(
        name=report.name,
        labels=report.labels,
        is_finished=report.state.is_finished,
        is_cancelled=report.state is JobState.CANCELLED,
    )


def _other_names(pairs: Sequence[tuple[Result, Result]]) -> Iterator[str]:
    for old, new in pairs[:1]:
        if old.program != new.program:
            yield f"Each job has one program, so {old.program} is compared with {new.program}."
        if old.stated_column != new.stated_column:
            yield f"Each job has one target, so {old.column} is compared with {new.column}."


def _notes(report: Report) -> Iterator[str]:
    if not report.state.is_finished:
        yield f"Job {report.job} is still {report.state}, so this is only a part of the answer."
    elif not report.setup:
        yield f"The report of job {report.job} does not record its flags and sources."
    if report.results and all(result.standing in NO_VERDICT for result in report.results):
        yield f"Job {report.job} gave no verdict at all."


def differences(
    before: Setup | None, after: Setup | None, pairs: Sequence[_Both]
) -> list[Difference]:
    """List what differs in the programs and the targets that both jobs have."""
    by_columns: dict[tuple[str, str], list[_Both]] = {}
    for old, new in pairs:
        by_columns.setdefault((old.stated_column, new.stated_column), []).append((old, new))
    found = []
    for (earlier, later), own in by_columns.items():
        column = later if earlier == later else f"{earlier} (now {later})"
        for what, describe in _FACTS.items():
            was, now = ({describe(pair[side]) for pair in own} - {""} for side in (0, 1))
            if was and now and was != now:
                sides = {"before": _listed(was), "after": _listed(now)}
                found.append(Difference.model_validate({"what": what, "of": column, **sides}))
    if before and after:
        programs = dict.fromkeys((old.program, new.program) for old, new in pairs)
        programs |= dict.fromkeys((name, name) for name in after.programs)
        for columns in by_columns:
            old_flags, new_flags = (
                _flags_of(setup, column)
                for setup, column in zip((before, after), columns, strict=True)
            )
            found += _other_flags(columns[1], old_flags, new_flags)
        for names in programs:
            found += _of_programs(before, after, *names)
    order = ["toolchain", "flags", "architecture", "devices", "sources", "cases"]
    return sorted(found, key=lambda each: order.index(each.what))


def _toolchain(result: Result) -> str:
    return (result.toolchain or "") + (f" (build {result.build})" if result.build else "")


def _device(result: Result) -> str:
    return (result.device_id or "") + (" (emulated)" if result.emulated else "")


_FACTS: dict[str, Callable[[Result], str]] = {
    "toolchain": _toolchain,
    "architecture": lambda result: result.arch or "",
    "devices": _device,
}


def _listed(names: set[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(sorted(names)[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _flags_of(setup: Setup, column: str) -> list[str]:
    target = setup.targets.get(column, TargetSetup())
    return [*target.flags, *(f"{name} ({_short(d)})" for name, d in target.files.items())]


def _other_flags(name: str, old: Sequence[str], new: Sequence[str]) -> Iterator[Difference]:
    """Yield the flags that one side lacks, or all of them if only their order differs."""
    if list(old) != list(new):
        gone, come = [f for f in old if f not in new], [f for f in new if f not in old]
        was, now = (gone, come) if gone or come else (old, new)
        yield Difference(what="flags", of=name, before=" ".join(was), after=" ".join(now))


def _of_programs(before: Setup, after: Setup, old_name: str, name: str) -> Iterator[Difference]:
    if (old := before.programs.get(old_name)) and (new := after.programs.get(name)):
        yield from _other_flags(name, old.flags, new.flags)
        if old.source != new.source:
            yield Difference(
                what="sources", of=name, before=_short(old.source), after=_short(new.source)
            )
        if old.checks and new.checks and old.checks != new.checks:
            yield Difference(
                what="cases", of=name, before=_short(old.checks), after=_short(new.checks)
            )


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]


def new_failures(baseline: Report | None, report: Report) -> list[Change]:
    """List the failures that a baseline did not have, or less badly. With none, all are new."""
    if baseline is None:
        baseline = Report(job="", name="", state=report.state, steps={}, results=[])
    kinds = (ChangeKind.BROKE, ADDED_FAILING, ChangeKind.FAILING_WORSE)
    return [change for change in diff_reports(baseline, report).changes if change.is_among(kinds)]
