"""Several devices, with the test playing them: whose fault a failure is, and what is moved."""

import pytest
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of, only

from ireefleet.executors.events import NodeJoined, NodeLeft
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.inventory import CodeTarget, Device
from ireefleet_jobs.protocol.running import Verified

PASSED = Verified(compared=True)
CRASHED = Verified(failure=Failure.of(Fault.CRASH, "It died."))
EACH_DEVICE = VMVX | {"spread": "each-device"}


@pytest.fixture
def stage(store):
    stage = Stage(store)
    stage.restart(node("a"), node("b"))
    return stage


def health(store):
    statuses = store.devices.statuses(store.devices.live_nodes())
    return {each.node: each.health for each in statuses}


def first_run(stage):
    (order,) = stage.answer(stage.up_to_compile(), COMPILED)
    return order


@pytest.mark.parametrize(
    ("on_the_peer", "blame", "owner", "words"),
    [
        (CRASHED, "everywhere", "program", "fails everywhere"),
        (PASSED, "only-here", "device", "fails only here"),
    ],
)
def test_a_peer_tells_where_a_case_fails_and_sound_devices_stay(
    stage, store, submit, on_the_peer, blame, owner, words
):
    job = submit(job_of(adds(1.0), target=VMVX))
    (peer,) = stage.answer(first := first_run(stage), CRASHED)
    assert peer.device_id != first.device_id
    assert peer.request.execution == first.request.execution
    stage.answer(peer, on_the_peer)
    result = only(store.views.report(job))
    assert (result.outcome, result.blame, result.device_id) == ("crash", blame, first.device_id)
    assert (result.owner, words in result.message) == (owner, True)
    assert set(health(store).values()) == {"healthy"}


def test_a_device_that_fails_the_known_good_suite_is_quarantined_until_restored(
    stage, store, submit
):
    job = submit(job_of(adds(1.0), *[{}] * 4, target=VMVX))
    orders = stage.answer(stage.up_to_compile(), COMPILED)
    failing, beside_it = [order for order in orders if order.device_id == "a/vmvx"]
    stage.faulty.add("a/vmvx")
    moved = stage.answer(failing, CRASHED)
    assert (stage.last.aborts, [order.device_id for order in moved]) == (
        [beside_it.id],
        ["b/vmvx"] * 2,
    )
    for order in (*moved, *orders):
        stage.answer(order, PASSED)
    report = store.views.report(job)
    assert (report.state, {result.device_id for result in report.results}) == (
        "succeeded",
        {"b/vmvx"},
    )
    assert "in quarantine" in str([result.warnings for result in report.results])

    stage.restart(node("a"), node("b"))
    stage.step()
    assert health(store) == {"a": "quarantined", "b": "healthy"}
    stage.faulty.clear()
    store.devices.restore(["a/vmvx"], "someone")
    stage.step()
    assert health(store)["a"] == "healthy"


def test_a_faulty_device_gets_no_work_and_its_own_results_are_lost_not_blamed(stage, store, submit):
    job = submit(job_of(adds(1.0), target=EACH_DEVICE, limits={"device_timeout": 999}))
    on_a, on_b = stage.answer(stage.up_to_compile(), COMPILED)
    stage.faulty.add("a/vmvx")
    stage.answer(on_a, CRASHED)
    stage.answer(on_b, PASSED)
    lost, passed = store.views.report(job).results
    assert (lost.outcome, lost.device_id, passed.outcome) == ("lost", "a/vmvx", "passed")
    assert "quarantined" in lost.message


def test_the_second_try_in_a_fresh_runner_is_on_the_same_device(stage, submit):
    submit(job_of(adds(1.0), target=VMVX))
    used = CRASHED.replace(failure=CRASHED.failure.replace(in_used_child=True))
    (again,) = stage.answer(first := first_run(stage), used)
    assert (again.device_id, again.fresh) == (first.device_id, True)


def test_a_drained_device_gets_no_work(stage, store, submit):
    stage.step()
    store.devices.drain(store.devices.find(["a"]), "someone")
    submit(job_of(adds(1.0), *[{}] * 3, target=VMVX))
    assert {order.device_id for order in stage.answer(stage.up_to_compile(), COMPILED)} == {
        "b/vmvx"
    }


def test_each_device_means_the_same_devices_to_the_next_scheduler(stage, store, submit):
    job = submit(job_of(adds(1.0), target=EACH_DEVICE))
    stage.answer(stage.up_to_compile(), COMPILED)
    stage.restart(node("b"), node("c"))
    stage.answer(*stage.step(), PASSED)
    results = store.views.report(job).results
    assert [(r.device_id, r.outcome) for r in results] == [("a/vmvx", "lost"), ("b/vmvx", "passed")]


def cpu_node(name, arch, *features, **more):
    facts = {"machine": "x86_64", "feature_changes": ""}
    cpu = Device(
        id=f"{name}/cpu", kind="cpu", name="", arch=arch, uri="", physical="cpu", facts=facts
    )
    return node(name, devices=(cpu.replace(features=frozenset(features)),), **more)


def compiled_for(order):
    has_avx512 = "--iree-llvmcpu-target-cpu=znver4" in order.request.flags
    code = CodeTarget(kind="cpu", machine="x86_64", features=("avx512f",) * has_avx512)
    return COMPILED.replace(digest=f"sha256:{has_avx512}", code=(code,))


def test_each_architecture_is_compiled_once_and_runs_only_where_it_can(stage, submit):
    stage.restart(
        cpu_node("a", "znver4", "avx512f"),
        cpu_node("b", "znver4", "avx512f"),
        cpu_node("c", "znver2"),
    )
    submit(job_of(adds(1.0), target={"spread": "each-device"}))
    compiles = stage.answer(*stage.step(), IMPORTED)
    runs = [run for order in compiles for run in stage.answer(order, compiled_for(order))]
    assert len(compiles) == 2
    assert {run.device_id: run.request.execution.module for run in runs} == {
        "a/cpu": "sha256:True",
        "b/cpu": "sha256:True",
        "c/cpu": "sha256:False",
    }


def test_a_case_is_built_again_when_only_a_lesser_cpu_is_left(stage, store, submit):
    stage.restart(cpu_node("a", "znver4", "avx512f"))
    job = submit(job_of(adds(1.0), limits={"device_timeout": 999}))
    stage.answer(compiling := stage.up_to_compile(), compiled_for(compiling))
    (compiling,) = stage.step(NodeJoined(cpu_node("c", "znver2")), NodeLeft("a", "gone"))
    stage.answer(*stage.answer(compiling, compiled_for(compiling)), PASSED)
    result = only(store.views.report(job))
    assert (result.outcome, result.arch, result.node) == ("passed", "znver2", "c")


def test_compile_on_chooses_the_node_that_compiles_but_not_the_one_that_runs(stage, submit):
    stage.restart(node("a"), node("b", "another-build", labels={"pool": "build"}), node("c"))
    submit(job_of(adds(1.0), target=VMVX | {"compile_on": {"pool": "build"}, "on": {"node": "c"}}))
    compiling = stage.up_to_compile()
    assert stage.last.orders == [("b", compiling)]
    assert stage.answer(compiling, COMPILED)[0].device_id == "c/vmvx"
