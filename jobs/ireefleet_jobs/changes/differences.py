"""What differs between two jobs themselves: toolchains, flags, sources, cases and devices."""

from collections.abc import Callable, Iterator, Sequence

from ireefleet_jobs.results.changes import Difference
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.results.setup import Setup, TargetSetup

_Both = tuple[Result, Result]
_MOST_NAMED = 8


def differences(
    before: Setup | None, after: Setup | None, pairs: Sequence[_Both]
) -> list[Difference]:
    """Of the programs and the targets that both have."""
    by_columns: dict[tuple[str, str], list[_Both]] = {}
    for old, new in pairs:
        by_columns.setdefault((old.stated_column, new.stated_column), []).append((old, new))
    found = []
    for (_, column), own in by_columns.items():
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
    return (result.device_id or "") + " (emulated)" * result.emulated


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
    """Only the flags that one side lacks, unless it is their order that differs."""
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
        if old.cases != new.cases:
            yield Difference(
                what="cases", of=name, before=_short(old.cases), after=_short(new.cases)
            )


def _short(digest: str) -> str:
    return digest.removeprefix("sha256:")[:12]
