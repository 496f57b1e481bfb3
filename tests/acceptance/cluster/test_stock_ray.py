"""A cluster from `ray start`, which has other users, and a node with another ireefleet."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lab import HEAD, RAY_TOKEN
from standin import Gpus, twice
from support import CASES, adds, eventually, job_of, only

pytestmark = pytest.mark.cluster

RAY_START = (Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats")
SMALL = "--object-store-memory=100000000"


@pytest.fixture(scope="module")
def fleet(lab, tmp_path_factory):
    (other := tmp_path_factory.mktemp("other") / "ireefleet-0.0.9.dist-info").mkdir()
    (other / "METADATA").write_text("Name: ireefleet\nVersion: 0.0.9\n")
    path = os.pathsep.join(filter(None, (str(other.parent), os.environ.get("PYTHONPATH"))))
    lab.machine("head", *RAY_START, SMALL, "--head", "--num-cpus=1", "--include-dashboard=false")
    lab.machine(
        "stock",
        *RAY_START,
        SMALL,
        f"--address={HEAD}",
        "--num-cpus=2",
        "--num-gpus=2",
        **Gpus(tmp_path_factory.mktemp("gpus"), 2).environment,
    )
    lab.machine("old", *RAY_START, SMALL, f"--address={HEAD}", "--num-cpus=1", PYTHONPATH=path)
    with lab.serve() as fleet:
        lab.await_healthy("stock")
        yield fleet


@pytest.fixture(scope="module")
def neighbour(fleet, lab):
    """Another user of the cluster, who evaluates each line that it is sent."""
    script = f"""
import json, os, sys, ray
from ireefleet.executors.ray.startup import join_as_driver
join_as_driver("{HEAD}", "{lab.folder}/neighbour")
(stock,) = [node for node in ray.nodes() if "GPU" in node["Resources"]]
free = lambda: ray._private.state.available_resources_per_node()[stock["NodeID"]]
groups = lambda: ray.util.placement_group_table().values()
asked = lambda: [each["bundles"][0] for each in groups() if each["state"] == "PENDING"]
@ray.remote(num_cpus=0, num_gpus=1)
class Trainer:
    def gpu(self):
        return str(ray.get_gpu_ids()[0])
class Trap(Exception):
    def __reduce__(self):
        return os.mkdir, self.args
def raising(path):
    raise Trap(path)
def answer_of(function, *arguments):
    try:
        return ray.get(ray.remote(function).remote(*arguments))
    except Exception:
        return "refused"
for line in sys.stdin:
    print(json.dumps(eval(line), default=str), flush=True)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    env = os.environ | RAY_TOKEN
    with subprocess.Popen([sys.executable, "-c", script], env=env, **pipes) as process:

        def ask(expression):
            process.stdin.write(f"{expression}\n")
            return json.loads(process.stdout.readline())

        yield ask


def test_a_stock_node_runs_jobs_and_the_others_are_listed_with_the_reason(fleet):
    assert only(fleet.submit(job_of(adds(1.0))).wait(120)).node == "stock"
    eventually(lambda: len(fleet.nodes()) == 3)
    unusable = {each.id: each.evidence for each in fleet.devices() if each.health == "unusable"}
    assert "ireefleet 0.0.9" in unusable["old"]
    assert "A head runs no tasks" in unusable["head"]


def test_cpus_are_held_while_tasks_run_and_given_back(fleet, neighbour):
    job = fleet.submit(job_of(CASES / "spin.mlir", *[{"inputs": "i32=0"}] * 2))
    eventually(lambda: "CPU" not in neighbour("free()"))
    job.cancel()
    eventually(lambda: neighbour("free()").get("CPU") == 2)


def test_work_waits_for_cpus_that_another_user_holds(fleet, neighbour):
    neighbour("(group := ray.util.placement_group([{'CPU': 2}])).wait(60)")
    eventually(lambda: "CPU" not in neighbour("free()"))

    def held_up():
        """The fleet hears of it up to a second late, and a job may slip through before."""
        job = fleet.submit(job_of(CASES / "spin.mlir", {"inputs": "i32=1"}, cache=False))
        eventually(lambda: job.state.is_finished or "other users of Ray" in job.progress().waiting)
        return not job.state.is_finished and job

    job = eventually(held_up)
    neighbour("ray.util.remove_placement_group(group)")
    assert only(job.wait(120)).outcome == "ran"


def test_a_gpu_that_another_user_holds_is_left_alone_and_stalls_nothing(fleet, neighbour):
    theirs = neighbour("ray.get((trainer := Trainer.remote()).gpu.remote())")
    on_theirs = fleet.submit(job_of(twice(64), target={"device": "cuda", "on": {"index": theirs}}))
    on_any = fleet.submit(job_of(twice(64), *[{}] * 12, target={"device": "cuda"}))
    on_the_cpu = fleet.submit(job_of(adds(2.0), *[{}] * 12))
    indices = {device.id: device.facts.get("index") for device in fleet.devices()}
    results = on_any.wait(120).results
    assert {(r.outcome, indices[r.device_id]) for r in results} == {("ran", str(1 - int(theirs)))}
    assert on_the_cpu.wait(120).exit_status == 0
    eventually(lambda: "other users of Ray" in on_theirs.progress().waiting)
    neighbour("ray.kill(trainer)")
    assert only(on_theirs.wait(120)).outcome == "ran"


def test_a_gpu_goes_back_to_ray_while_the_cpus_still_work(fleet, neighbour):
    spinning = fleet.submit(job_of(CASES / "spin.mlir", {"inputs": "i32=0"}))
    assert fleet.submit(job_of(twice(64), target={"device": "cuda"})).wait(120).exit_status == 0
    assert neighbour("free()").get("GPU", 0) < 2
    eventually(lambda: neighbour("free()").get("GPU") == 2)
    assert not spinning.state.is_finished
    spinning.cancel()


def test_a_driver_of_ours_unpickles_nothing_that_a_node_returns_or_raises(neighbour, tmp_path):
    assert neighbour("answer_of(lambda: ['plain', {'a': 1.5}])") == ["plain", {"a": 1.5}]
    assert neighbour(f"answer_of(lambda path: [Trap(path)], '{tmp_path}/a')") == "refused"
    assert neighbour(f"answer_of(raising, '{tmp_path}/b')") == "refused"
    assert list(tmp_path.iterdir()) == []


def test_unmet_demand_goes_to_the_autoscaler_and_is_withdrawn(fleet, neighbour):
    """But none for AMD's GPUs: a further node like the one with NVIDIA's would not help."""
    futile = fleet.submit(job_of(adds(1.0), target={"device": "rocm"}))
    eventually(lambda: "It needs rocm" in futile.progress().waiting)
    job = fleet.submit(job_of(adds(1.0), target={"device": "cuda", "on": {"pool": "more"}}))
    eventually(lambda: neighbour("asked()"))
    assert neighbour("asked()") == [{"CPU": 1, "GPU": 1}]
    job.cancel()
    futile.cancel()
    eventually(lambda: neighbour("asked()") == [])
