"""Runs one job's flows as far as what is known allows."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from ireefleet_jobs.devices import Node
from ireefleet_jobs.job import Job
from ireefleet_jobs.matching import explain_lack, sites_for
from ireefleet_jobs.planning.flow import Find, Flow, Fork, Found, Verdict
from ireefleet_jobs.planning.pipeline import plan_pair
from ireefleet_jobs.tasks import Answer, Done, TaskSpec, key_of

_STEPS_PER_ADVANCE = 2000
"""A huge job is planned in slices, between which other jobs are served and the lease renewed."""


@dataclass
class Advance:
    """What a plan newly wants and newly knows."""

    tasks: dict[str, TaskSpec] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    was_cut_short: bool = False


class Plan:
    """Each key is asked for once, however many of the job's flows need it."""

    def __init__(self, job_id: str, job: Job) -> None:
        self._job_id = job_id
        self._cache = job.cache
        self._ready: deque[tuple[Flow[None], object]] = deque(
            (plan_pair(job, *pair), None) for pair in job.pairs()
        )
        self._asking: dict[str, list[Flow[None]]] = {}
        self._answers: dict[str, Done[Answer] | None] = {}
        self._finding: dict[Find, list[Flow[None]]] = {}
        self._finding_since: dict[Find, float] = {}

    @property
    def is_finished(self) -> bool:
        return not (self._ready or self._asking or self._finding)

    @property
    def is_searching(self) -> bool:
        return bool(self._finding)

    def lack(self, nodes: Collection[Node]) -> str:
        """What the job is searching for in vain, if anything."""
        unmet = (find.needs for find in self._finding if not sites_for(find.needs, nodes))
        return next((explain_lack(needs, nodes) for needs in unmet), "")

    def task_finished(self, key: str, done: Done[Answer]) -> None:
        if key in self._answers:
            self._answers[key] = done
        self._ready.extendleft((flow, done) for flow in reversed(self._asking.pop(key)))

    def advance(self, nodes: Collection[Node] | None, now: float) -> Advance:
        """Go on for one slice. `nodes` is None while the fleet is still being probed."""
        advance = Advance()
        for _ in range(_STEPS_PER_ADVANCE):
            if nodes is not None and not self._ready:
                self._search(nodes, now)
            if not self._ready:
                return advance
            self._resume(*self._ready.popleft(), advance)
        advance.was_cut_short = True
        return advance

    def _resume(self, flow: Flow[None], value: object, advance: Advance) -> None:
        try:
            effect = flow.send(value)
        except StopIteration:
            return
        match effect:
            case TaskSpec():
                self._ask(flow, effect, advance)
            case Find():
                self._finding.setdefault(effect, []).append(flow)
            case Fork():
                self._ready.extend((each, None) for each in (*effect.flows, flow))
            case Verdict():
                advance.verdicts.append(effect)
                self._ready.appendleft((flow, None))

    def _ask(self, flow: Flow[None], task: TaskSpec, advance: Advance) -> None:
        cacheable = task.request.cacheable
        key = key_of(task.request, "" if cacheable and self._cache else self._job_id)
        if done := self._answers.get(key):
            self._ready.append((flow, done))
            return
        if key not in self._asking:
            advance.tasks[key] = task
            if cacheable:  # Only these can be asked for again, so only these are remembered.
                self._answers[key] = None
        self._asking.setdefault(key, []).append(flow)

    def _search(self, nodes: Collection[Node], now: float) -> None:
        for find in list(self._finding):
            sites = sites_for(find.needs, nodes)
            if sites or now - self._finding_since.setdefault(find, now) >= find.timeout:
                found = Found(sites, "" if sites else explain_lack(find.needs, nodes))
                self._ready.extend((flow, found) for flow in self._finding.pop(find))
                self._finding_since.pop(find, None)
