"""A large job is planned a window at a time, which must change nothing but the memory."""

from collections import Counter

import pytest
from stage import VMVX, Stage, node
from support import adds, job_of

from ireefleet import JobSpec, Program, Target
from ireefleet.scheduler import planner
from ireefleet.store.statistics import measure
from ireefleet_jobs.planning.window import SMALLEST_WINDOW
from ireefleet_jobs.protocol.running import Verified

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
CASES = 10 * SMALLEST_WINDOW


@pytest.fixture
def stage(store, monkeypatch):
    monkeypatch.setattr(planner, "LARGEST_WINDOW", SMALLEST_WINDOW)
    return Stage(store)


def many_cases(count=CASES, target=VMVX, **settings):
    return job_of(adds(1.0), *[{}] * count, target=target, **settings)


def waiting_tasks(store):
    return sum(n for _, state, n in measure(store.database).open_tasks if state == "waiting")


def verifying(stage):
    """Plays on until the first cases are sent."""
    orders = stage.step()
    while not any(order.request.step == "verify" for order in orders):
        orders = stage.work(orders)
    return orders


def test_only_a_window_becomes_tasks_and_the_rest_is_counted(stage, store, submit):
    job = submit(many_cases())
    orders = verifying(stage)
    stage.step()
    waiting, unplanned = waiting_tasks(store), store.views.progress(job).unplanned
    assert waiting <= SMALLEST_WINDOW
    assert len(orders) + waiting + unplanned == CASES
    assert measure(store.database).unplanned_cases == unplanned
    names = [result.case for result in stage.finish(job, orders=orders).results]
    assert names == ["main", *(f"main-{n}" for n in range(2, CASES + 1))]


def test_an_urgent_job_fills_a_fleet_that_is_larger_than_its_window(stage, submit):
    submit(many_cases(priority=-1))
    orders = verifying(stage)
    urgent = submit(many_cases())
    stage.restart(node(slots=200, memory=1 << 40))
    orders = verifying(stage)
    while more := stage.step():
        orders += more
    assert Counter(order.job for order in orders) == {urgent: 200}


def test_submitters_take_turns_whatever_the_sizes_of_their_jobs(stage, submit):
    submit(many_cases(), "large")
    for _ in range(4):
        submit(many_cases(SMALLEST_WINDOW), "small")
    orders, served = verifying(stage), Counter()
    while served.total() < 200:
        served.update(order.submitter for order in orders)
        orders = stage.work(orders)
    assert served["large"] == served["small"]


def test_a_target_that_waits_for_a_device_holds_back_no_other(stage, store, submit):
    programs = [Program(source=adds(1.0), name=f"p{n}") for n in range(CASES)]
    targets = [Target(device="cuda"), Target(**VMVX)]
    job = submit(JobSpec(program=programs, target=targets, limits={"device_timeout": 500}))
    orders = []
    while stage.now < 499:
        orders = stage.work(orders)
    assert Counter(r.target for r in store.views.report(job).results) == {"vmvx": CASES}
    stage.wait(5)
    outcomes = Counter(result.outcome for result in store.views.report(job).results)
    assert outcomes == {"passed": CASES, "unplaceable": CASES}


def test_cases_that_wait_for_each_other_do_not_close_the_window(stage, submit):
    job = submit(many_cases(target=[VMVX | {"name": "a"}, VMVX | {"name": "b"}]))
    report = stage.finish(job, lambda order: order.request.step == "verify" and Verified())
    assert Counter(result.outcome for result in report.results) == {"ran": 2 * CASES}


def test_a_new_scheduler_runs_no_case_twice_and_cancelling_leaves_no_task(stage, store, submit):
    job, other = submit(many_cases()), submit(many_cases())
    orders, positions = verifying(stage), []
    for _ in range(30):
        positions += [order.request.position for order in orders if order.job == job]
        orders = stage.work(orders)
    stage.restart(node(devices=()))
    stage.events.pop()  # Until its nodes are probed, it cannot come to the tasks that wait.
    stage.step()
    store.jobs.cancel(other)
    stage.step()
    assert 0 < waiting_tasks(store) <= SMALLEST_WINDOW + 4

    def noting(order):
        positions.append(order.request.position)

    stage.restart()
    assert len(stage.finish(job, noting).results) == len(set(positions)) == len(positions) == CASES
    assert waiting_tasks(store) == 0
