"""What each module of a report costs, and whether it is pinned, in words that all reports share."""

from collections.abc import Sequence
from typing import NamedTuple

from ireefleet_jobs.base.units import show_duration, show_size
from ireefleet_jobs.results.report import Result, by_module

HEADINGS = ("Module", "Size", "Peak memory", "Load time", "Pinned to")


class ModuleCosts(NamedTuple):
    size: int | None
    """With the weights that its import has moved out of it."""
    peak_memory: int | None
    """In the case that needs the most."""
    load_ms: float | None

    @staticmethod
    def of(results: Sequence[Result]) -> "ModuleCosts":
        first = results[0]
        size = first.compile and first.compile.size
        runs = [each.run for each in results if each.run]
        return ModuleCosts(
            size + (first.weights_size or 0) if size else None,
            max((each.peak_memory for each in runs), default=None),
            min((each.load_ms for each in runs), default=None),
        )


class ModuleRow(NamedTuple):
    name: str
    size: str
    peak_memory: str
    load_time: str
    pinned_to: str


def module_rows(results: Sequence[Result]) -> list[ModuleRow]:
    """Describe each module, the pinned ones first."""
    rows = []
    for own in by_module(results):
        size, memory, load_ms = ModuleCosts.of(own)
        row = ModuleRow(
            f"{own[0].program} on {own[0].column}",
            show_size(size) if size else "",
            show_size(memory) if memory else "",
            show_duration(load_ms / 1e3) if load_ms is not None else "",
            own[0].pinned_to or "",
        )
        rows += [row] if any(row[1:]) else []
    return sorted(rows, key=lambda row: not row.pinned_to)
