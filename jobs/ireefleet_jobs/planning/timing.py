"""Time a case that has verified: alone, or in turns with its rivals on a device that all fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.answers import Raced, Timed
from ireefleet_jobs.devices import Needs
from ireefleet_jobs.planning.building import Build
from ireefleet_jobs.planning.flow import Find, Flow, Meet, Stage
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.tasks import BenchmarkRequest, Done, Entry, Execution

_LARGEST_HEAT = 16
"""Each entry is a process with its module loaded."""


@dataclass(frozen=True, eq=False)
class _Contender:
    pair: Pair
    build: Build
    draft: Draft
    entry: Entry
    needs: Needs
    """Narrowed to the device that verified it."""
    fits: frozenset[str] = frozenset()

    @property
    def identity(self) -> object:
        """In a sweep, variants that gave one module are timed once."""
        return self.entry.model_dump_json() if self.pair.target.variant else self.draft.position


def time_case(
    pair: Pair, build: Build, draft: Draft, execution: Execution, needs: Needs, device_id: str
) -> Flow[Done[Timed]]:
    calls = tuple(call.replace(expect=None) for call in execution.calls)
    assert draft.case and draft.case.benchmark
    method = draft.case.benchmark.model_dump(include={"threads", "mode"})
    entry = Entry(execution=execution.replace(calls=calls), toolchain=pair.on_demand, **method)
    ours = _Contender(pair, build, draft, entry, needs.replace(device_id=device_id, alone="device"))
    heat = [ours]
    if pair.job.has_rivals(pair.program, pair.target):
        ours = replace(ours, fits=frozenset(d.id for d in (yield Find(needs, timeout=0)).devices))
        place = (draft.case_key, pair.target.against or pair.target.name)
        heat = next(
            each for each in _heats((yield Meet(Stage.TO_BE_TIMED, place, ours))) if ours in each
        )
    entries = {each.identity: each.entry for each in heat}
    raced = yield from _race(heat, tuple(entries.values()))
    timed = Timed(failure=raced.answer.failure)
    if not raced.answer.failure:
        timed = raced.answer.entries[list(entries).index(ours.identity)]
    timed = timed.replace(warnings=(*timed.warnings, *raced.answer.warnings))
    return Done(raced.task_id, timed, raced.node, raced.device_id)


def _heats(contenders: Sequence[_Contender]) -> list[list[_Contender]]:
    heats: list[list[_Contender]] = []
    for contender in sorted(contenders, key=lambda each: each.draft.position):
        open_to_it = (
            heat
            for heat in heats
            if heat[0].needs.device_id in contender.fits
            and len({each.identity for each in (*heat, contender)}) <= _LARGEST_HEAT
            and all(each.draft.indices != contender.draft.indices for each in heat)
        )
        if heat := next(open_to_it, None):
            heat.append(contender)
        else:
            heats.append([contender])
    return heats


def _race(heat: Sequence[_Contender], entries: tuple[Entry, ...]) -> Flow[Done[Raced]]:
    """Every contender asks for this very task, so it runs once."""
    first = heat[0]
    pair, alone, case = first.pair, first.needs, first.draft.case
    assert case and case.benchmark
    # With the framework beside it, where that node has it.
    both = alone.replace(software=(*alone.software, *pair.framework.items()), alone="node")
    has_one_model = pair.frontend.extra and all(c.pair.program is pair.program for c in heat)
    beside = has_one_model and not pair.job.bundling and (yield Find(both, timeout=0)).sites
    request = BenchmarkRequest(
        software=pair.runtime,
        position=first.draft.position + "+" * first.draft.moves,
        entries=entries,
        settings=case.benchmark,
        reference=first.build.model if beside else None,
    )
    label = first.draft.label + (f" and {len(heat) - 1} more" if len(heat) > 1 else "")
    done: Done[Raced] = yield pair.task(request, label, both if beside else alone)
    return done
