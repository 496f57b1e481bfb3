import pytest
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of, only

from ireefleet.executors.events import NodeJoined, NodeLeft, NodesProbed, OrderReplied
from ireefleet.scheduler.engine import SchedulerEngine
from ireefleet.scheduler.retries import MOST_LOSSES
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.building import Compiled
from ireefleet_jobs.protocol.running import DeviceChecked, Verified
from ireefleet_jobs.protocol.tasks import Reply
from ireefleet_jobs.results.report import Output


@pytest.fixture
def stage(store):
    return Stage(store)


def compile_only(**settings):
    return job_of(adds(1.0), target=VMVX | {"run": False}, **settings)


def failure(code, **hints):
    return Failure.of(code, "it broke.").replace(**hints)


def test_equal_work_in_flight_runs_once_unless_the_cache_is_off(stage, store, submit):
    first = submit(compile_only())
    compiling = stage.up_to_compile()
    second = submit(compile_only())
    assert stage.step() == []
    submit(compile_only(cache=False))
    assert len(stage.step()) == 1
    stage.answer(compiling, COMPILED)
    counts = [store.views.report(job).steps["compile"] for job in (first, second)]
    assert [(each.ran, each.cached) for each in counts] == [(1, 0), (0, 1)]


def test_cancelling_spares_shared_work_and_aborts_the_rest(stage, store, submit):
    first, second = submit(compile_only()), submit(compile_only())
    compiling = stage.up_to_compile()
    store.jobs.cancel(first)
    stage.step()
    assert stage.last.aborts == []
    store.jobs.cancel(second)
    stage.step()
    assert stage.last.aborts == [compiling.id]
    stage.answer(compiling, COMPILED)
    assert only(store.views.report(second)).outcome == "cancelled"


def test_late_answer_from_a_lost_node_changes_nothing(stage, store, submit):
    job = submit(compile_only())
    stale = stage.up_to_compile()
    (again,) = stage.step(NodeLeft("n", "gone"), NodeJoined(node("m")), NodesProbed())
    stage.answer(stale, Compiled(failure=failure(Fault.DIAGNOSTIC)))
    assert store.views.report(job).results == []
    stage.answer(again, COMPILED)
    assert (only(store.views.report(job)).outcome, only(store.views.report(job)).node) == (
        "compiled",
        "m",
    )


def test_a_task_under_which_nodes_keep_dying_is_lost(stage, store, submit):
    job = submit(compile_only())
    stage.up_to_compile()
    for _ in range(MOST_LOSSES):
        stage.step(NodeLeft("n", "gone"), NodeJoined(node()), NodesProbed())
    report = store.views.report(job)
    assert (only(report).outcome, report.exit_status) == ("lost", 3)


def test_a_new_scheduler_resumes_a_job_at_no_cost(stage, store, submit):
    job = submit(compile_only(cache=False))
    stage.up_to_compile()
    for _ in range(MOST_LOSSES + 1):
        stage.restart()
        (compiling,) = stage.step()
    stage.answer(compiling, COMPILED)
    outcomes = [attempt.outcome for attempt in store.records.attempts_of_job(job)]
    assert outcomes == ["done", *["interrupted"] * (MOST_LOSSES + 1), "done"]
    assert store.views.report(job).state == "succeeded"


@pytest.mark.parametrize(
    ("broke", "is_cached"),
    [
        (failure(Fault.DIAGNOSTIC), True),
        (failure(Fault.REFUSED), False),
        (failure(Fault.CRASH), False),
    ],
)
def test_diagnostics_are_cached_and_crashes_are_not(stage, submit, broke, is_cached):
    submit(compile_only())
    stage.answer(stage.up_to_compile(), Compiled(failure=broke))
    submit(compile_only())
    assert len(stage.step()) == (0 if is_cached else 1)


def test_another_build_of_the_toolchain_compiles_again(stage, submit):
    submit(compile_only())
    stage.answer(stage.up_to_compile(), COMPILED)
    stage.restart(node(toolchain="build-b"))
    submit(compile_only())
    assert stage.up_to_compile().request.software == {"iree 1": "build-b"}


def test_a_shared_task_that_times_out_is_tried_with_the_wider_limit(stage, submit):
    submit(compile_only(limits={"compile_timeout": 1}))
    compiling = stage.up_to_compile()
    submit(compile_only(limits={"compile_timeout": 99}))
    stage.step()
    (again,) = stage.answer(compiling, Compiled(failure=failure(Fault.TIME_LIMIT)))
    assert again.limits.compile_timeout == 99


def test_a_wrong_answer_is_a_mismatch_even_if_a_fresh_runner_gives_the_right_one(
    stage, store, submit
):
    job = submit(job_of(adds(1.0), target=VMVX))
    (used,) = stage.answer(stage.up_to_compile(), COMPILED)
    (fresh,) = stage.answer(used, Verified(failure=failure(Fault.WRONG_OUTPUT, in_used_child=True)))
    stage.answer(fresh, Verified(compared=True))
    report = store.views.report(job)
    result = only(report)
    assert (result.outcome, result.is_flaky, report.exit_status) == ("mismatch", True, 1)
    assert "right in a fresh process" in result.message


def test_a_wrong_answer_that_does_not_repeat_keeps_its_outputs(stage, store, submit):
    job = submit(job_of(adds(1.0), target=VMVX))
    (used,) = stage.answer(stage.up_to_compile(), COMPILED)
    staged = store.artifacts.stage([b"four"])
    wrong = Verified(
        failure=failure(Fault.WRONG_OUTPUT, in_used_child=True),
        outputs=(Output(type="f32", artifact=staged.digest, name="output 0"),),
        wrong_outputs=("output 0",),
    )
    (fresh,) = stage.step(OrderReplied(used.id, Reply(answer=wrong), [staged]))
    stage.answer(fresh, Verified(compared=True))
    result = only(store.views.report(job))
    assert (result.outcome, result.wrong_outputs) == ("mismatch", ["output 0"])
    assert store.artifacts.read(result.outputs[0].artifact) == b"four"


@pytest.mark.parametrize(
    ("code", "outcome"), [(Fault.WRONG_OUTPUT, "mismatch"), (Fault.CRASH, "passed")]
)
def test_a_restart_before_the_fresh_try_ends_does_not_hide_the_first_failure(
    stage, store, submit, code, outcome
):
    job = submit(job_of(adds(1.0), target=VMVX))
    (used,) = stage.answer(stage.up_to_compile(), COMPILED)
    stage.answer(used, Verified(failure=failure(code, in_used_child=True)))
    stage.restart(node("other"), node())
    (fresh,) = stage.step()
    assert (fresh.fresh, fresh.device_id) == (True, used.device_id)
    stage.answer(fresh, Verified(compared=True))
    result = only(store.views.report(job))
    assert (result.outcome, result.is_flaky) == (outcome, True)


def test_a_failure_in_a_used_runner_that_passes_in_a_fresh_one_is_flaky(
    stage, store, submit, cli, database_url
):
    job = submit(job_of(adds(1.0), target=VMVX))
    (used,) = stage.answer(stage.up_to_compile(), COMPILED)
    (fresh,) = stage.answer(used, Verified(failure=failure(Fault.CRASH, in_used_child=True)))
    assert (used.fresh, fresh.fresh) == (False, True)
    stage.answer(fresh, Verified(compared=True))
    result = only(store.views.report(job))
    assert (result.outcome, result.is_flaky, result.warnings[0][:5]) == ("passed", True, "Flaky")
    there = ("--db", database_url) if database_url else ()
    shown = cli("show", job, *there)
    assert (shown.returncode, "1 flaky" in shown.stdout.splitlines()[-1]) == (0, True)
    assert cli("wait", job, "--fail-if-flaky", *there).returncode == 1
    assert [each.outcome for each in store.records.attempts_of_result(result.id)][-2:] == [
        "crash",
        "done",
    ]


def test_a_job_waits_for_a_device_as_long_as_it_allows(stage, store, submit):
    job = submit(job_of(adds(1.0), target={"device": "cuda"}, limits={"device_timeout": 5}))
    stage.answer(*stage.step(), IMPORTED)
    stage.step()
    assert store.views.state(job) == "running"
    stage.now += 5
    stage.step()
    assert only(store.views.report(job)).outcome == "unplaceable"


def test_each_device_gets_a_result_from_one_compile(stage, store, submit):
    stage.restart(node("a"), node("b"))
    job = submit(job_of(adds(1.0), target=VMVX | {"spread": "each-device"}))
    for order in stage.answer(stage.up_to_compile(), COMPILED):
        stage.answer(order, Verified())
    assert [result.device_id for result in store.views.report(job).results] == ["a/vmvx", "b/vmvx"]


def test_a_waiting_job_says_why(stage, store, submit):
    submit(job_of(adds(1.0), *[{}] * 9, target=VMVX, priority=1))
    stage.answer(stage.up_to_compile(), COMPILED)
    behind = submit(job_of(adds(2.0)))
    no_gpu = submit(job_of(adds(1.0), target={"device": "cuda"}, limits={"device_timeout": 99}))
    stage.step()
    assert "higher priority" in store.views.progress(behind).waiting
    assert "needs cuda" in store.views.progress(no_gpu).waiting


def test_a_small_job_is_served_next_although_another_user_has_thousands_waiting(stage, submit):
    submit(job_of(adds(1.0), *[{}] * 3000, target=VMVX), "busy")
    running = stage.answer(stage.up_to_compile(), COMPILED)
    submit(job_of(adds(2.0)), "modest")
    stage.step()
    stage.step()
    (order,) = stage.answer(running[0], Verified())
    assert order.request.step == "import"


def test_an_embedded_scheduler_leaves_a_servers_jobs_alone(stage, submit):
    submit(compile_only(), via_server=True)
    assert stage.step() == []


def test_a_retry_runs_only_what_failed_and_keeps_its_history(stage, store, submit):
    job = submit(job_of(adds(1.0), {"name": "good"}, {"name": "bad"}, target=VMVX))
    good, bad = stage.answer(stage.up_to_compile(), COMPILED)
    stage.answer(good, Verified(compared=True))
    stage.answer(bad, Verified(failure=failure(Fault.TIME_LIMIT)))
    store.jobs.retry(job)
    (again,) = stage.step()
    assert again.request == bad.request
    stage.answer(again, Verified(compared=True))
    assert [result.outcome for result in store.views.report(job).results] == ["passed"] * 2
    assert "timeout" in [attempt.outcome for attempt in store.records.attempts_of_job(job)]


def test_a_job_waits_for_the_first_check_of_a_device_that_was_slow_to_answer(store, submit):
    (device,) = node().devices
    slow = node(devices=(device.replace(facts={"unreached": "It has not answered yet."}),))
    job = submit(job_of(adds(1.0), target=VMVX))
    engine = SchedulerEngine(store, store.leases.acquire("test"), for_server=True)
    events, usual = [NodeJoined(slow), NodesProbed()], {"import": IMPORTED, "compile": COMPILED}
    checks = []
    for now in range(8):
        orders = [order for _, order in engine.run_pass(events, now).orders]
        checks += [each for each in orders if each.request.step not in usual]
        events = [
            OrderReplied(each.id, Reply(answer=usual[each.request.step]), [])
            for each in orders
            if each not in checks
        ]
    assert not store.views.state(job).is_finished
    found = OrderReplied(checks[0].id, Reply(answer=DeviceChecked(found=device)), [])
    ((_, order),) = engine.run_pass([found], 8).orders
    assert order.job == job
