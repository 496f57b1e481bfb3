"""What becomes of work while its device is drained, its node is away or its job is cancelled."""

import pytest
from stage import COMPILED, IMPORTED, MAIN, VMVX, Stage, node
from support import adds, job_of


@pytest.fixture
def stage(store):
    return Stage(store)


@pytest.mark.parametrize("is_planned", [False, True])
def test_work_waits_for_a_drained_device_however_long_and_says_so(stage, store, submit, is_planned):
    stage.step()
    job = submit(job_of(adds(1.0), target=VMVX, limits={"device_timeout": 5}))
    orders = [stage.up_to_compile()] if is_planned else []
    store.devices.drain(["n/vmvx"], "admin")
    for _ in range(30):
        orders = stage.work(orders)
    assert "n/vmvx is drained" in (waiting := store.views.progress(job).waiting)
    assert "waits until" in waiting
    store.devices.restore(["n/vmvx"], "admin")
    assert stage.finish(job).state == "succeeded"


def test_a_node_that_is_not_back_after_a_restart_has_that_in_its_devices_history(stage, store):
    def events():
        return [each.what for each in store.devices.statuses([])[0].history]

    stage.step()
    stage.restart(node("other"))
    assert store.devices.await_nodes()
    stage.step()
    assert (events()[0], store.devices.await_nodes()) == ("lost", False)
    stage.restart(node(), node("other"))
    stage.step()
    assert "back" in events()


def test_cancelling_keeps_a_result_for_each_default_case_that_is_known(stage, store, submit):
    functions = (*MAIN, MAIN[0].replace(name="second"))
    job = submit(job_of(adds(1.0), target=VMVX))
    (importing,) = stage.step()
    (compiling,) = stage.answer(importing, IMPORTED.replace(functions=functions))
    first, _ = stage.answer(compiling, COMPILED.replace(functions=functions))
    stage.work([first])
    store.jobs.cancel(job)
    results = [(each.case, each.outcome) for each in store.views.report(job).results]
    assert results == [("main", "passed"), ("second", "cancelled")]
