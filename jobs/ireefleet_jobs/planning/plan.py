"""Runs one job's flows as far as what is known allows."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import Needs, Node, Site
from ireefleet_jobs.planning.flow import (
    Barrier,
    FallbackNote,
    FindSites,
    Flow,
    Fork,
    FoundSites,
    Verdict,
)
from ireefleet_jobs.planning.matching import explain_lack, sites_for, unplaceable
from ireefleet_jobs.planning.start import plan_pair
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec, key_of
from ireefleet_jobs.resolve.job import Job

_STEPS_PER_ADVANCE = 2000
"""A huge job is planned in slices, between which other jobs are served and the lease renewed."""


@dataclass
class PlanProgress:
    """What a plan newly wants and newly knows."""

    tasks: dict[str, TaskSpec] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[FallbackNote] = field(default_factory=list)
    findings: dict[str, list[Site]] = field(default_factory=dict)
    """To be given to any later plan of this job."""
    was_cut_short: bool = False


class _RunningFlow(NamedTuple):
    flow: Flow[None]
    program: int
    """Its own, or the one that it is timed against."""


class Plan:
    """Each key is asked for once, however many of the job's flows need it."""

    def __init__(
        self, job_id: str, job: Job, build: str, findings: Mapping[str, list[Site]] | None = None
    ) -> None:
        """`build` is the fingerprint of our own code, which shapes every cached answer."""
        self._job_id, self._build = job_id, build
        self._findings = dict(findings or {})
        self._ready: deque[tuple[_RunningFlow, object]] = deque(
            (
                _RunningFlow(
                    plan_pair(job, at, program, target),
                    job.baselines[1].get(program.against or "", at[0]),
                ),
                None,
            )
            for at, program, target in job.pairs()
        )
        self._alive = Counter(running.program for running, _ in self._ready)
        self._asking: dict[str, list[_RunningFlow]] = {}
        self._answers: dict[str, FinishedTask[Answer] | None] = {}
        self._finding: dict[FindSites, list[_RunningFlow]] = {}
        self._finding_since: dict[FindSites, float] = {}
        self._at_barrier: dict[int, list[tuple[_RunningFlow, Barrier]]] = {}

    @property
    def is_finished(self) -> bool:
        return not (self._ready or self._asking or self._finding)

    @property
    def sought(self) -> dict[Needs, int]:
        """What the job is searching for, and how many of its flows wait on each."""
        return {find.needs: len(waiting) for find, waiting in self._finding.items()}

    def lack(self, nodes: Collection[Node]) -> str:
        """What the job is searching for in vain, if anything."""
        unmet = (needs for needs in self.sought if not sites_for(needs, nodes))
        return next((explain_lack(needs, nodes) for needs in unmet), "")

    def task_finished(self, key: str, done: FinishedTask[Answer]) -> None:
        if key in self._answers:
            self._answers[key] = done
        self._ready.extendleft((running, done) for running in reversed(self._asking.pop(key)))

    def advance(
        self, nodes: Collection[Node] | None, now: float, *, may_give_up: bool = True
    ) -> PlanProgress:
        """Go on for one slice. `nodes` is None while the fleet is still being probed."""
        advance = PlanProgress()
        for _ in range(_STEPS_PER_ADVANCE):
            if nodes is not None and not self._ready:
                self._search(nodes, now, advance, may_give_up)
            if not self._ready:
                return advance
            self._resume(*self._ready.popleft(), advance)
        advance.was_cut_short = True
        return advance

    def _resume(self, running: _RunningFlow, value: object, advance: PlanProgress) -> None:
        try:
            effect = running.flow.send(value)
        except StopIteration:
            self._alive[running.program] -= 1
            self._release_barrier(running.program)
            return
        match effect:
            case TaskSpec():
                self._ask(running, effect, advance)
            case Verdict():
                advance.verdicts.append(effect)
                self._ready.appendleft((running, None))
            case FallbackNote():
                advance.notes.append(effect)
                self._ready.appendleft((running, None))
            case FindSites():
                self._finding.setdefault(effect, []).append(running)
            case Fork():
                forks = [_RunningFlow(flow, running.program) for flow in effect.flows]
                self._alive[running.program] += len(forks)
                self._ready.extendleft((each, None) for each in (running, *reversed(forks)))
            case Barrier():
                self._at_barrier.setdefault(running.program, []).append((running, effect))
                self._release_barrier(running.program)

    def _ask(self, running: _RunningFlow, task: TaskSpec, advance: PlanProgress) -> None:
        cacheable = task.request.cacheable
        is_shared = cacheable and not task.ignores_cache
        key = key_of(task.request, self._build if is_shared else self._job_id)
        if done := self._answers.get(key):
            self._ready.append((running, done))
            return
        if key not in self._asking:
            advance.tasks[key] = task
            if cacheable:  # Only these can be asked for again, so only these are remembered.
                self._answers[key] = None
        self._asking.setdefault(key, []).append(running)

    def _release_barrier(self, program: int) -> None:
        if len(self._at_barrier.get(program, ())) < max(1, self._alive[program]):
            return
        waiting, contribution = self._at_barrier.pop(program), dict[object, list[object]]()
        stage = min(barrier.stage for _, barrier in waiting)
        present = [each for each in waiting if each[1].stage == stage]
        if later := [each for each in waiting if each[1].stage != stage]:
            self._at_barrier[program] = later
        for _, barrier in present:
            contribution.setdefault(barrier.place, []).append(barrier.contribution)
        self._ready.extend((running, contribution[barrier.place]) for running, barrier in present)

    def _search(
        self, nodes: Collection[Node], now: float, advance: PlanProgress, may_give_up: bool
    ) -> None:
        for find in list(self._finding):
            key = digest_of(find.needs.model_dump_json().encode()) if find.once else ""
            sites = self._findings.get(key) or sites_for(find.needs, nodes)
            if sites and key and key not in self._findings:
                self._findings[key] = advance.findings[key] = sites
            is_overdue = now - self._finding_since.setdefault(find, now) >= find.timeout
            if sites or (is_overdue and may_give_up):
                found = FoundSites(sites, None if sites else unplaceable(find.needs, nodes))
                self._ready.extend((running, found) for running in self._finding.pop(find))
                self._finding_since.pop(find, None)
