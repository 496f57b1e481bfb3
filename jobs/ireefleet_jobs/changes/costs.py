"""How the cost of compiling and running a module changed between two jobs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ireefleet_jobs.base.units import show_duration, show_size
from ireefleet_jobs.changes.verdicts import Changed
from ireefleet_jobs.results.changes import ChangeKind
from ireefleet_jobs.results.report import CompileCost, RunCost

_BEYOND_NOISE = 1.5
_BEYOND_LOAD = 10
"""For the clock's times of earlier releases, which other programs stretch."""


@dataclass(frozen=True)
class _Measure:
    subject: str
    more: ChangeKind
    less: ChangeKind
    show: Callable[[float], str]
    least_difference: float
    least_ratio: float = _BEYOND_NOISE


def _size(amount: float) -> str:
    return show_size(int(amount))


_COMPILE_TIME = _Measure(
    "the compile time", ChangeKind.COMPILES_SLOWER, ChangeKind.COMPILES_FASTER, show_duration, 0.4
)
_COMPILE_MEMORY = _Measure(
    "the compiler's memory",
    ChangeKind.COMPILES_IN_MORE_MEMORY,
    ChangeKind.COMPILES_IN_LESS_MEMORY,
    _size,
    64 << 20,
)
_MODULE_SIZE = _Measure("the module", ChangeKind.LARGER, ChangeKind.SMALLER, _size, 0, 1.05)
_MEMORY = _Measure("its memory", ChangeKind.MORE_MEMORY, ChangeKind.LESS_MEMORY, _size, 4 << 20)
_LOAD_TIME = _Measure(
    "the load time", ChangeKind.LOADS_SLOWER, ChangeKind.LOADS_FASTER, show_duration, 0.1
)


class CostComparison:
    """Finds changes of cost, and remembers which kinds it had figures for."""

    def __init__(self) -> None:
        self.measured: set[ChangeKind] = set()

    def of_compiles(self, old: CompileCost, new: CompileCost) -> Iterator[Changed]:
        ratio = max(old.seconds, new.seconds) / max(min(old.seconds, new.seconds), 1e-3)
        if old.hardware == new.hardware and (new.hardware or ratio >= _BEYOND_LOAD):
            yield from self._compare(_COMPILE_TIME, old.seconds, new.seconds)
        yield from self._compare(_COMPILE_MEMORY, old.peak_memory, new.peak_memory)
        yield from self._compare(_MODULE_SIZE, old.size or 0, new.size or 0)
        if None not in (old.dispatches, new.dispatches) and old.dispatches != new.dispatches:
            detail = f"the number of dispatches was {old.dispatches}, now {new.dispatches}"
            yield Changed(ChangeKind.DISPATCHES, detail)

    def of_runs(self, old: RunCost, new: RunCost) -> Iterator[Changed]:
        if bool(old.hardware) == bool(new.hardware):
            yield from self._compare(_MEMORY, old.peak_memory, new.peak_memory)
        if old.hardware and old.hardware == new.hardware:
            yield from self._compare(_LOAD_TIME, old.load_ms / 1e3, new.load_ms / 1e3)

    def _compare(self, measure: _Measure, old: float, new: float) -> Iterator[Changed]:
        if not (old and new):
            return
        self.measured.add(measure.more)
        is_far = max(old / new, new / old) >= measure.least_ratio
        if is_far and abs(new - old) >= measure.least_difference:
            figures = f"was {measure.show(old)}, now {measure.show(new)} ({new / old:.2f}×)"
            kind = measure.more if new > old else measure.less
            yield Changed(kind, f"{measure.subject} {figures}", new / old)
