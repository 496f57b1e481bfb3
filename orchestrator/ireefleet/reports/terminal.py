"""A report for a terminal or a pipe. Users' text goes in as `Text`, so it is never markup."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ireefleet_jobs.outcomes import FINE, NO_VERDICT
from ireefleet_jobs.report import Report, Result
from ireefleet_jobs.text import printable
from ireefleet_jobs.units import show_duration

_MOST_ROWS = 200
_MOST_NAMED = 4


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """Without the columns that are empty throughout."""
    cells = [[c if isinstance(c, Text) else Text(printable(c)) for c in row] for row in rows]
    used = [i for i in range(len(headings)) if any(row[i].plain for row in cells)]
    made = Table(box=None, pad_edge=False, header_style="bold")
    for index in used:
        made.add_column(headings[index], overflow="fold")
    for row in cells:
        made.add_row(*(row[index] for index in used))
    return made


def render_report(report: Report) -> Iterator[RenderableType]:
    results = report.results
    shown = results if len(results) <= _MOST_ROWS else [r for r in results if not r.as_expected]
    if shown:
        headings = (
            "PROGRAM",
            "CASE",
            "TARGET",
            "DEVICE",
            "OUTCOME",
            "TIME",
            "FRAMEWORK",
            "SPEED-UP",
        )
        places = {(result.target, result.device_id) for result in results if result.device_id}
        is_spread = len(places) > len(dict(places))
        yield table(headings, (_row(result, is_spread) for result in shown))
    yield from _notes(shown)
    yield from _warnings(results)
    yield from _routes(shown)
    yield Text()
    yield _summary(report)


def _row(result: Result, with_device: bool) -> list[str | Text]:
    is_fine = result.outcome in FINE
    style = "red" if not result.as_expected else "green" if is_fine else "yellow"
    note = "" if is_fine == result.as_expected else " (unexpected)" if is_fine else " (expected)"
    at_step = "" if is_fine or result.outcome in NO_VERDICT else f" at {result.step}"
    timing = result.timing
    return [
        result.program,
        result.case or "-",
        result.target,
        (with_device and result.device_id) or "",
        Text(result.outcome + at_step + note, style),
        show_duration(timing.median_ms / 1e3) if timing else "",
        show_duration(timing.reference_ms / 1e3) if timing and timing.reference_ms else "",
        f"{timing.speedup:.2f}×" if timing and timing.speedup else "",
    ]


def _name(result: Result) -> str:
    return f"{result.program}{f'/{result.case}' if result.case else ''} on {result.target}"


def _names(results: Sequence[Result]) -> str:
    more = len(results) - _MOST_NAMED
    return ", ".join(map(_name, results[:_MOST_NAMED])) + (f" and {more} more" if more > 0 else "")


def _indented(text: str, style: str = "") -> Text:
    return Text("\n".join(f"  {line}" for line in printable(text).splitlines()), style)


def _notes(results: Sequence[Result]) -> Iterator[Text]:
    """What went wrong, once for all the results that share it, and outputs that were kept."""
    groups: dict[tuple[str, ...], list[Result]] = {}
    for result in results:
        if (not result.as_expected and result.outcome != "cancelled") or result.outputs:
            key = (result.outcome, result.message, result.id if result.outputs else "")
            groups.setdefault(key, []).append(result)
    for group in groups.values():
        first = group[0]
        yield Text()
        yield Text(
            printable(f"{_names(group)}: {first.outcome}"),
            "bold" if first.as_expected else "bold red",
        )
        if first.message:
            yield _indented(first.message)
        if first.step == "import" and first.files and not first.as_expected:
            name, digest = next(iter(first.files.items()))
            yield _indented(f"For {name}: ireefleet fetch {digest}", "dim")
        for output in first.outputs:
            kept = f", kept as {output.artifact}" if output.values is None else f"={output.values}"
            yield _indented(f"{output.name} was {output.type}{kept}")
        if first.outcome in ("mismatch", "disagreed"):
            yield _indented("If this is close enough, state `rtol` and `atol`.", "dim")
        elif not first.as_expected and first.outcome not in NO_VERDICT:
            yield _indented(f"For the command and its output: ireefleet logs {first.id}", "dim")


def _warnings(results: Sequence[Result]) -> Iterator[Text]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        for warning in result.warnings:
            groups.setdefault(warning, []).append(result)
    for warning, group in groups.items():
        yield Text()
        yield Text(printable(f"Warning for {_names(group)}:"), "yellow")
        yield _indented(warning)


def _routes(results: Sequence[Result]) -> Iterator[Text]:
    routes = dict.fromkeys((result.program, result.route) for result in results if result.route)
    if routes:
        yield Text()
    for program, route in routes:
        yield Text(printable(f"{program} came by {route}"), "dim")


def _summary(report: Report) -> Text:
    outcomes = Counter(result.outcome for result in report.results)
    tally = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
    work = ", ".join(f"{step} {n.ran} ran / {n.cached} cached" for step, n in report.steps.items())
    return Text.assemble(
        printable(f"Job {report.job} ({report.name}) "),
        (report.state.value, "bold green" if report.exit_status == 0 else "bold red"),
        f": {tally or 'no results yet'}",
        (f"\nTasks: {work}" if work else "", "dim"),
        printable(f"\n{report.waiting}" if report.waiting else ""),
    )
