"""Runs one job's flows as far as what is known allows."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ireefleet_jobs.answers import Answer
from ireefleet_jobs.devices import Needs, Node, Site
from ireefleet_jobs.job import Job
from ireefleet_jobs.matching import explain_lack, sites_for, unplaceable
from ireefleet_jobs.planning.flow import Find, Flow, Fork, Found, Meet, Note, Verdict
from ireefleet_jobs.planning.start import plan_pair
from ireefleet_jobs.tasks import Done, TaskSpec, key_of
from ireefleet_jobs.value import digest_of

_STEPS_PER_ADVANCE = 2000
"""A huge job is planned in slices, between which other jobs are served and the lease renewed."""


@dataclass
class Advance:
    """What a plan newly wants and newly knows."""

    tasks: dict[str, TaskSpec] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    findings: dict[str, list[Site]] = field(default_factory=dict)
    """To be given to any later plan of this job."""
    was_cut_short: bool = False


class _Strand(NamedTuple):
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
        self._ready: deque[tuple[_Strand, object]] = deque(
            (
                _Strand(
                    plan_pair(job, at, program, target),
                    job.baselines[1].get(program.against or "", at[0]),
                ),
                None,
            )
            for at, program, target in job.pairs()
        )
        self._alive = Counter(strand.program for strand, _ in self._ready)
        self._asking: dict[str, list[_Strand]] = {}
        self._answers: dict[str, Done[Answer] | None] = {}
        self._finding: dict[Find, list[_Strand]] = {}
        self._finding_since: dict[Find, float] = {}
        self._meeting: dict[int, list[tuple[_Strand, Meet]]] = {}

    @property
    def is_finished(self) -> bool:
        return not (self._ready or self._asking or self._finding)

    @property
    def sought(self) -> dict[Needs, int]:
        """What the job is searching for, and how many of its flows wait on each."""
        return {find.needs: len(strands) for find, strands in self._finding.items()}

    def lack(self, nodes: Collection[Node]) -> str:
        """What the job is searching for in vain, if anything."""
        unmet = (needs for needs in self.sought if not sites_for(needs, nodes))
        return next((explain_lack(needs, nodes) for needs in unmet), "")

    def task_finished(self, key: str, done: Done[Answer]) -> None:
        if key in self._answers:
            self._answers[key] = done
        self._ready.extendleft((strand, done) for strand in reversed(self._asking.pop(key)))

    def advance(
        self, nodes: Collection[Node] | None, now: float, *, may_give_up: bool = True
    ) -> Advance:
        """Go on for one slice. `nodes` is None while the fleet is still being probed."""
        advance = Advance()
        for _ in range(_STEPS_PER_ADVANCE):
            if nodes is not None and not self._ready:
                self._search(nodes, now, advance, may_give_up)
            if not self._ready:
                return advance
            self._resume(*self._ready.popleft(), advance)
        advance.was_cut_short = True
        return advance

    def _resume(self, strand: _Strand, value: object, advance: Advance) -> None:
        try:
            effect = strand.flow.send(value)
        except StopIteration:
            self._alive[strand.program] -= 1
            self._end_meeting(strand.program)
            return
        match effect:
            case TaskSpec():
                self._ask(strand, effect, advance)
            case Verdict():
                advance.verdicts.append(effect)
                self._ready.appendleft((strand, None))
            case Note():
                advance.notes.append(effect)
                self._ready.appendleft((strand, None))
            case Find():
                self._finding.setdefault(effect, []).append(strand)
            case Fork():
                forks = [_Strand(flow, strand.program) for flow in effect.flows]
                self._alive[strand.program] += len(forks)
                self._ready.extendleft((each, None) for each in (strand, *reversed(forks)))
            case Meet():
                self._meeting.setdefault(strand.program, []).append((strand, effect))
                self._end_meeting(strand.program)

    def _ask(self, strand: _Strand, task: TaskSpec, advance: Advance) -> None:
        cacheable = task.request.cacheable
        is_shared = cacheable and not task.ignores_cache
        key = key_of(task.request, self._build if is_shared else self._job_id)
        if done := self._answers.get(key):
            self._ready.append((strand, done))
            return
        if key not in self._asking:
            advance.tasks[key] = task
            if cacheable:  # Only these can be asked for again, so only these are remembered.
                self._answers[key] = None
        self._asking.setdefault(key, []).append(strand)

    def _end_meeting(self, program: int) -> None:
        if len(self._meeting.get(program, ())) < max(1, self._alive[program]):
            return
        waiting, brought = self._meeting.pop(program), dict[object, list[object]]()
        stage = min(meet.stage for _, meet in waiting)
        present = [each for each in waiting if each[1].stage == stage]
        if later := [each for each in waiting if each[1].stage != stage]:
            self._meeting[program] = later
        for _, meet in present:
            brought.setdefault(meet.place, []).append(meet.brought)
        self._ready.extend((strand, brought[meet.place]) for strand, meet in present)

    def _search(
        self, nodes: Collection[Node], now: float, advance: Advance, may_give_up: bool
    ) -> None:
        for find in list(self._finding):
            key = digest_of(find.needs.model_dump_json().encode()) if find.once else ""
            sites = self._findings.get(key) or sites_for(find.needs, nodes)
            if sites and key and key not in self._findings:
                self._findings[key] = advance.findings[key] = sites
            is_overdue = now - self._finding_since.setdefault(find, now) >= find.timeout
            if sites or (is_overdue and may_give_up):
                found = Found(sites, None if sites else unplaceable(find.needs, nodes))
                self._ready.extend((strand, found) for strand in self._finding.pop(find))
                self._finding_since.pop(find, None)
