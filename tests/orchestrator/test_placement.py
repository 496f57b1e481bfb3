from itertools import count
from types import SimpleNamespace

import pytest

from ireefleet.scheduler.backlog import Backlog
from ireefleet.scheduler.lifecycle import Claim, Task, TaskState
from ireefleet.scheduler.placement import Capacity, place
from ireefleet_jobs.devices import Code, Needs, Node
from ireefleet_jobs.outcomes import Step
from ireefleet_jobs.tasks import TaskSpec

IDS = count(1)
ANYWHERE = Needs()


def task(job="j", submitter="s", priority=0, needs=ANYWHERE):
    spec = TaskSpec(SimpleNamespace(step=Step.COMPILE), needs, None, job)
    return Task(next(IDS), "", spec, None, {job: Claim(job, submitter, priority)})


def fleet_of(slots, *tasks):
    backlog, capacity = Backlog(), Capacity()
    capacity.join(Node(name="n", slots=slots, memory=1, devices=(), software={}))
    for each in tasks:
        backlog.add(each)
    return backlog, capacity


def placed(backlog, capacity):
    return [each.spec.label for each, _ in place(backlog, capacity)]


def test_priority_goes_first_and_then_submitters_and_their_jobs_take_turns():
    tasks = [task("a1", "a")] + [task(job, job[0]) for job in ("a1", "a2", "b1", "b1", "b1")]
    order = placed(*fleet_of(7, *tasks, task("urgent", "c", priority=1)))
    assert order == ["urgent", "a1", "b1", "a2", "b1", "a1", "b1"]


def test_a_task_that_fits_nowhere_holds_up_no_other():
    gpu = task("gpu", priority=9, needs=Needs(code=Code(kind="cuda")))
    assert placed(*fleet_of(1, gpu, task("cpu"), task("cpu"))) == ["cpu"]


def test_a_benchmark_drains_its_node_and_then_has_it_alone():
    backlog, capacity = fleet_of(2, task("first"))
    ((first, site),) = place(backlog, capacity)
    backlog.add(task("benchmark", needs=Needs(alone=True)))
    backlog.add(task("later"))
    assert placed(backlog, capacity) == []
    capacity.give_back(first.spec.needs, site.node)
    assert placed(backlog, capacity) == ["benchmark"]


def test_a_move_that_the_lifecycle_does_not_list_raises_with_the_history():
    finished = task()
    finished.move(TaskState.DONE)
    with pytest.raises(RuntimeError, match="waiting → done"):
        finished.move(TaskState.RUNNING)
