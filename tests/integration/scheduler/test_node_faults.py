"""A node's or a device's trouble, with the test playing the cluster: who pays for it."""

from itertools import pairwise

import pytest
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of, only

from ireefleet.executors.events import NodeJoined, NodeLeft, OrderWaits
from ireefleet.scheduler.retries import MOST_LOSSES
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.running import Verified

PASSED = Verified(compared=True)
READ_ONLY = "It cannot write in /disk: Read-only file system."


@pytest.fixture
def stage(store):
    return Stage(store)


@pytest.fixture
def two_nodes(stage):
    stage.restart(node("a"), node("b"))
    return stage


def cases(count, **settings):
    return job_of(adds(1.0), *[{"name": f"c{n}"} for n in range(count)], target=VMVX, **settings)


def runs(stage):
    return stage.answer(stage.up_to_compile(), COMPILED)


def lose_the_node(stage, is_orderly=False):
    return stage.step(NodeLeft("n", "gone", is_orderly), NodeJoined(node()))


def lose_the_scheduler(stage):
    stage.restart()
    return stage.step()


def status(store, name):
    return next(e for e in store.devices.statuses(store.devices.live_nodes()) if e.node == name)


def test_an_orderly_stop_costs_a_task_none_of_its_tries(stage, store, submit):
    job = submit(cases(1))
    runs(stage)
    for _ in range(3 * MOST_LOSSES):
        (order,) = lose_the_node(stage, is_orderly=True)
    stage.answer(order, PASSED)
    *stopped, _ = (each for each in store.records.attempts_of_job(job) if each.step == "verify")
    assert {(a.outcome, a.code, a.owner) for a in stopped} == {
        ("interrupted", "node_stopped", "node")
    }
    assert store.views.report(job).exit_status == 0


def test_only_the_task_that_keeps_killing_its_node_alone_is_lost(stage, store, submit):
    job = submit(cases(4))
    orders, company = runs(stage), []
    killer = orders[0].request
    while orders:
        if any(order.request == killer for order in orders):
            company.append(len(orders) - 1)
            orders = lose_the_node(stage)
        else:
            orders = [new for order in orders for new in stage.answer(order, PASSED)]
    assert company == [3, 3, *[0] * MOST_LOSSES]
    lost, *others = store.views.report(job).results
    assert (lost.outcome, lost.owner, lost.code) == ("lost", "node", "node_lost")
    assert f"{MOST_LOSSES} of them with a node to itself" in lost.message
    assert [each.outcome for each in others] == ["passed"] * 3


@pytest.mark.parametrize("innocents", [1, 3])
@pytest.mark.parametrize("lose", [lose_the_node, lose_the_scheduler])
def test_losses_count_only_while_the_fleet_is_not_losing_other_work(
    stage, store, submit, lose, innocents
):
    submit(cases(innocents, name="innocent"))
    runs(stage)
    for order in lose(stage):
        stage.answer(order, PASSED)
    job = submit(cases(1))
    stage.step()
    for _ in range(2 * MOST_LOSSES):
        assert len(lose_the_node(stage)) == 1
    stage.wait(61)
    for _ in range(MOST_LOSSES):
        assert not store.views.state(job).is_finished
        lose_the_node(stage)
    assert only(store.views.report(job)).outcome == "lost"


def test_the_next_scheduler_knows_which_losses_counted(stage, store, submit):
    job = submit(cases(1))
    runs(stage)
    for _ in range(MOST_LOSSES - 1):
        lose_the_node(stage)
    (order,) = lose_the_scheduler(stage)
    stage.wait(61)
    stage.fail(order, Fault.KILLED)
    assert only(store.views.report(job)).code == "killed"


def test_a_retry_waits_for_another_node_although_its_own_is_free(stage, submit):
    stage.restart(node("a", slots=1), node("b", slots=1))
    submit(cases(2))
    first, second = runs(stage)
    assert stage.fail(first, Fault.NODE_ERROR) == []
    (again,) = stage.answer(second, PASSED)
    assert (again.request, again.device_id) == (first.request, second.device_id)


def test_an_unsound_node_leaves_service_with_the_evidence_and_returns(two_nodes, store, submit):
    stage, job = two_nodes, submit(cases(8))
    orders = runs(stage)
    stage.check_failures["a/vmvx"] = Failure.of(Fault.NODE_UNSOUND, READ_ONLY)
    elsewhere = []
    while orders:
        if (order := orders.pop(0)).device_id == "a/vmvx":
            elsewhere += (new := stage.fail(order, Fault.NODE_UNSOUND, READ_ONLY))
        else:
            elsewhere += (new := stage.answer(order, PASSED))
        orders += new
    assert {order.device_id for order in elsewhere} == {"b/vmvx"}
    assert store.views.report(job).exit_status == 0
    assert (status(store, "a").health, READ_ONLY in status(store, "a").evidence) == (
        "unusable",
        True,
    )

    stage.wait(100)
    times = [at for at, order in stage.checks if order.request.of_the_node]
    assert [b - a for a, b in pairwise(times)][:6] == [2, 4, 8, 16, 30, 30]
    stage.check_failures.clear()
    stage.wait(30)
    assert status(store, "a").health == "healthy"
    submit(cases(8))
    assert "a/vmvx" in {order.device_id for order in stage.step()}


def test_a_node_that_fails_what_works_elsewhere_leaves_service(two_nodes, store, submit):
    stage = two_nodes
    submit(cases(6))
    orders = runs(stage)
    on_a = [order for order in orders if order.device_id == "a/vmvx"]
    for order in (order for order in orders if order not in on_a):
        stage.answer(order, PASSED)
    moved = [new for each in on_a for new in stage.fail(each, Fault.KILLED, "It was killed.")]
    for order in moved:
        assert status(store, "a").health == "healthy"
        stage.answer(order, PASSED)
    assert "3 tasks in a row failed on it. It was killed" in status(store, "a").evidence


@pytest.mark.parametrize(("jobs", "health"), [(1, "healthy"), (3, "unusable")])
def test_one_jobs_failures_alone_take_no_node_out_of_service(stage, store, submit, jobs, health):
    for _ in range(jobs):
        submit(cases(3 // jobs))
    for order in runs(stage):
        stage.fail(order, Fault.KILLED)
    assert status(store, "n").health == health


def test_with_no_sound_node_a_job_says_why_and_then_blames_the_node(stage, store, submit):
    job = submit(cases(1, program={"xfail": {"vmvx": "verify"}}))
    (order,) = runs(stage)
    assert store.leases.state().why_unready == ""
    stage.check_failures["n/vmvx"] = Failure.of(Fault.NODE_UNSOUND, READ_ONLY)
    stage.fail(order, Fault.NODE_UNSOUND, READ_ONLY)
    stage.wait(2)
    assert READ_ONLY in store.views.progress(job).waiting
    assert store.leases.state().why_unready == "Every node is out of service."
    stage.wait(60)
    report = store.views.report(job)
    assert (only(report).outcome, only(report).owner, report.exit_status) == ("lost", "node", 3)


@pytest.mark.parametrize("code", [Fault.TIME_LIMIT, Fault.KILLED, Fault.MEMORY_REFUSED])
def test_a_check_that_could_not_finish_says_nothing(stage, store, submit, code):
    job = submit(cases(1))
    (order,) = runs(stage)
    stage.check_failures["n/vmvx"] = Failure.of(code, "It did not get through.")
    stage.fail(order, Fault.CRASH)
    assert (status(store, "n").health, store.views.report(job).results) == ("healthy", [])
    stage.check_failures.clear()
    stage.wait(2)
    assert (status(store, "n").health, only(store.views.report(job)).owner) == (
        "healthy",
        "program",
    )


def test_a_device_that_hangs_in_three_ever_longer_checks_is_quarantined(stage, store):
    stage.check_failures["n/vmvx"] = Failure.of(Fault.TIME_LIMIT, "The runner did not finish.")
    stage.step()
    store.devices.request_check(["n/vmvx"], "someone")
    stage.wait(5)
    assert [order.limits.run_timeout for _, order in stage.checks] == [20, 40, 80]
    assert status(store, "n").health == "quarantined"


def test_a_device_whose_checks_lack_memory_is_never_quarantined(two_nodes, store, submit):
    job = submit(cases(1))
    (order,) = runs(two_nodes)
    two_nodes.check_failures[order.device_id] = Failure.of(Fault.MEMORY_REFUSED, "No memory.")
    two_nodes.fail(order, Fault.CRASH)
    (moved,) = two_nodes.wait(100)
    two_nodes.answer(moved, PASSED)
    assert store.views.report(job).exit_status == 0
    unchecked = status(store, order.device_id[0])
    assert (unchecked.health, "could not finish" in unchecked.evidence) == ("unchecked", True)


def test_a_quarantine_is_checked_ever_less_often_and_ends_after_three_passes(stage, store):
    stage.faulty.add("n/vmvx")
    stage.step()
    store.devices.request_check(["n/vmvx"], "someone")
    stage.wait(75)
    assert [b[0] - a[0] for a, b in pairwise(stage.checks)] == [10, 20, 40]
    stage.faulty.clear()
    stage.checks.clear()
    stage.wait(80)
    assert ([order.fresh for _, order in stage.checks], status(store, "n").health) == (
        [True] * 3,
        "healthy",
    )


def test_a_job_waits_for_the_first_check_of_a_device_that_came_in_quarantine(stage, store, submit):
    stage.faulty.add("n/vmvx")
    stage.step()
    store.devices.request_check(["n/vmvx"], "someone")
    stage.step()
    stage.faulty.clear()
    job = submit(cases(1))
    stage.restart()
    stage.answer(*runs(stage), PASSED)
    assert store.views.report(job).exit_status == 0


def test_refused_memory_stands_only_after_a_try_with_the_node_to_itself(stage, store, submit):
    job = submit(cases(2))
    greedy, other = runs(stage)
    assert stage.fail(greedy, Fault.MEMORY_REFUSED) == []
    (alone,) = stage.answer(other, PASSED)
    assert (alone.request, alone.frees_memory, alone.alone) == (greedy.request, True, "")
    stage.fail(alone, Fault.MEMORY_REFUSED)
    assert [each.outcome for each in store.views.report(job).results] == ["out_of_memory", "passed"]


def test_mlir_whose_signatures_were_lost_with_a_node_is_not_compiled_without(stage, store, submit):
    job = submit(cases(1))
    lost = IMPORTED.replace(functions=(), failure=Failure.internal("KeyError"))
    assert stage.answer(*stage.step(), lost) == []
    assert only(store.views.report(job)).outcome == "internal_error"


def test_a_job_says_what_its_task_waits_for_on_the_node(stage, store, submit):
    job = submit(cases(1))
    (order,) = runs(stage)
    stage.step(OrderWaits(order.id, "A benchmark of another fleet has the CPU."))
    assert "another fleet" in store.views.progress(job).waiting
    stage.step(OrderWaits(order.id, ""))
    assert store.views.progress(job).waiting == ""
