"""Runs one job's flows as far as what is known allows."""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ireefleet_jobs.devices.inventory import Node, Site
from ireefleet_jobs.planning.barriers import Barriers
from ireefleet_jobs.planning.flow import (
    Barrier,
    Effect,
    FallbackNote,
    FindSites,
    Flow,
    Fork,
    ForkCases,
    Gather,
    ProvisionalVerdict,
    RunJob,
    Verdict,
)
from ireefleet_jobs.planning.flow_queues import first_queues, flows_in_groups
from ireefleet_jobs.planning.searches import SiteSearches
from ireefleet_jobs.planning.window import (
    LARGEST_WINDOW,
    FlowQueue,
    FlowSource,
    NewFlow,
    Window,
    WindowSize,
)
from ireefleet_jobs.planning.workflows import workflow_of
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec, key_of
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.report import Conclusion, Report

_STEPS_PER_ADVANCE = 2000
"""A huge job is planned in slices, between which other jobs are served and the lease renewed."""


@dataclass
class PlanProgress:
    """What a plan newly wants and newly knows."""

    tasks: dict[str, TaskSpec] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    provisional: list[Verdict] = field(default_factory=list)
    notes: list[FallbackNote] = field(default_factory=list)
    conclusion: Conclusion | None = None
    findings: dict[str, list[Site]] = field(default_factory=dict)
    """To be given to any later plan of this job."""
    was_cut_short: bool = False


@dataclass
class _Gathering:
    parent: "_RunningFlow"
    count: int
    returned: dict[int, object] = field(default_factory=dict)


class _RunningFlow(NamedTuple):
    flow: Flow[Any]
    group: int
    queue: FlowQueue
    gathering: _Gathering | None = None
    position: int = 0
    """Among those that are gathered."""


class _AskedTask(NamedTuple):
    is_cacheable: bool
    waiting: list[_RunningFlow]


class Plan:
    """Each key is out only once at a time, however many of the job's flows need it."""

    def __init__(
        self,
        job_id: str,
        job: Job,
        build: str,
        findings: Mapping[str, list[Site]] | None = None,
        window: int = LARGEST_WINDOW,
    ) -> None:
        """`build` is the fingerprint of our own code, which shapes every cached answer."""
        self._job_id, self._build = job_id, build
        self.searches = SiteSearches[_RunningFlow](findings or {})
        self.window = Window()
        self._ready = deque[tuple[_RunningFlow, object]]()
        self._asked: dict[str, _AskedTask] = {}
        self._awaited_jobs: dict[str, list[_RunningFlow]] = {}
        self._recent_answers = OrderedDict[str, FinishedTask[Answer]]()
        """They spare the store a question. Only cacheable tasks are asked for again."""
        self._most_recent = 2 * window
        self.workflow = workflow_of(job.workflow) if job.workflow else None
        if self.workflow:
            self._barriers = Barriers[_RunningFlow]([1])
            flow = self.workflow.run()
            self._ready.append((_RunningFlow(flow, 0, FlowQueue("workflow", in_progress=1)), None))
        else:
            self._barriers = Barriers(flows_in_groups(job))
            for key, source in first_queues(job, window).items():
                self.window.add_queue(key, source)

    @property
    def is_finished(self) -> bool:
        waits = self._asked or self._awaited_jobs or self.searches
        return not (self._ready or waits or self.window.unplanned)

    def task_finished(self, key: str, done: FinishedTask[Answer]) -> None:
        asked = self._asked.pop(key)
        if asked.is_cacheable:
            self._recent_answers[key] = done
            if len(self._recent_answers) > self._most_recent:
                self._recent_answers.popitem(last=False)
        self._ready.extendleft((running, done) for running in reversed(asked.waiting))

    def job_finished(self, key: str, report: Report) -> None:
        self._ready.extend((running, report) for running in self._awaited_jobs.pop(key))

    def advance(
        self,
        nodes: Collection[Node] | None,
        now: float,
        size: WindowSize,
        *,
        may_give_up: bool = True,
    ) -> PlanProgress:
        """Go on for one slice. `nodes` is None while the fleet is still being probed."""
        progress = PlanProgress(was_cut_short=True)
        for _ in range(_STEPS_PER_ADVANCE):
            if not self._ready:
                self._start_a_flow(size)
            if not self._ready and nodes is not None:
                self._ready.extend(self.searches.answers(nodes, now, may_give_up=may_give_up))
            if not self._ready:
                progress.was_cut_short = False
                break
            self._resume(*self._ready.popleft(), progress)
        progress.findings = self.searches.take_new_findings()
        return progress

    def _start_a_flow(self, size: WindowSize) -> None:
        if started := self.window.start_next(size):
            new, queue = started
            self._ready.append((_RunningFlow(new.flow, new.group, queue), None))

    def _resume(self, running: _RunningFlow, value: object, progress: PlanProgress) -> None:
        try:
            effect = running.flow.send(value)
        except StopIteration as end:
            self._ended(running, end.value)
            return
        match effect:
            case TaskSpec():
                self._ask(running, effect, progress)
            case FindSites():
                self.searches.add(effect, running)
            case Barrier():
                running.queue.in_progress -= 1
                self._wake(self._barriers.wait(running.group, running, effect))
            case Gather():
                self._gather(running, effect)
            case RunJob(key, job):
                if key not in self._awaited_jobs:
                    progress.jobs[key] = job
                self._awaited_jobs.setdefault(key, []).append(running)
            case _:
                self._carry_out(running, effect, progress)
                self._ready.appendleft((running, None))

    def _carry_out(self, running: _RunningFlow, effect: Effect, progress: PlanProgress) -> None:
        """An effect that its flow does not wait on."""
        group, queue = running.group, running.queue
        match effect:
            case Verdict():
                progress.verdicts.append(effect)
            case ProvisionalVerdict(verdict):
                progress.provisional.append(verdict)
            case FallbackNote():
                progress.notes.append(effect)
            case Conclusion():
                progress.conclusion = effect
            case Fork(flows):
                self._start_now([_RunningFlow(flow, group, queue) for flow in flows])
            case ForkCases(flows, count, needs):
                self._barriers.join(group, count)
                source = FlowSource((NewFlow(flow, group) for flow in flows), count)
                self.window.add_fork(queue, needs, source)

    def _start_now(self, flows: list[_RunningFlow]) -> None:
        for each in reversed(flows):
            self._barriers.join(each.group, 1)
            each.queue.in_progress += 1
            self._ready.appendleft((each, None))

    def _gather(self, parent: _RunningFlow, effect: Gather) -> None:
        if not effect.flows:
            self._ready.appendleft((parent, []))
            return
        gathering = _Gathering(parent, len(effect.flows))
        self._start_now(
            [
                _RunningFlow(flow, parent.group, parent.queue, gathering, position)
                for position, flow in enumerate(effect.flows)
            ]
        )
        self._leave(parent)

    def _ended(self, running: _RunningFlow, returned: object) -> None:
        if gathering := running.gathering:
            gathering.returned[running.position] = returned
            if len(gathering.returned) == gathering.count:  # Its parent takes its place.
                in_order = [gathering.returned[index] for index in range(gathering.count)]
                self._ready.appendleft((gathering.parent, in_order))
                return
        self._leave(running)

    def _leave(self, running: _RunningFlow) -> None:
        running.queue.in_progress -= 1
        self._wake(self._barriers.leave(running.group))

    def _wake(self, released: Iterable[tuple[_RunningFlow, object]]) -> None:
        for running, answer in released:
            running.queue.in_progress += 1
            self._ready.append((running, answer))

    def _ask(self, running: _RunningFlow, task: TaskSpec, progress: PlanProgress) -> None:
        is_cacheable = task.request.cacheable
        is_shared = is_cacheable and not task.ignores_cache
        key = key_of(task.request, self._build if is_shared else self._job_id)
        if done := self._recent_answers.get(key):
            self._recent_answers.move_to_end(key)
            self._ready.append((running, done))
            return
        if key not in self._asked:
            progress.tasks[key] = task
            self._asked[key] = _AskedTask(is_cacheable, [])
        self._asked[key].waiting.append(running)
