"""A cluster from `ray start`, which has other users, and a node with another ireefleet."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from lab import HEAD, RAY_TOKEN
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
    lab.machine("stock", *RAY_START, SMALL, f"--address={HEAD}", "--num-cpus=2", "--num-gpus=2")
    lab.machine("old", *RAY_START, SMALL, f"--address={HEAD}", "--num-cpus=1", PYTHONPATH=path)
    with lab.serve() as fleet:
        lab.await_healthy("stock")
        yield fleet


@pytest.fixture(scope="module")
def neighbour(fleet, lab):
    """Another user of the cluster, who evaluates each line that it is sent."""
    script = f"""
import json, os, sys, ray
from ray.experimental.internal_kv import _internal_kv_get
from ireefleet.cluster.holdings import Holdings
from ireefleet.cluster.startup import join_as_driver
from ireefleet_jobs.devices import Device, Node
join_as_driver("{HEAD}", "{lab.folder}/neighbour")
(stock,) = [node for node in ray.nodes() if "GPU" in node["Resources"]]
free = lambda: ray._private.state.available_resources_per_node()[stock["NodeID"]]
asked = lambda: json.loads(_internal_kv_get(b"autoscaler_resource_request") or "[]")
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


def test_a_gpu_is_used_only_when_ray_grants_that_very_one(neighbour):
    """Ray's GPUs are only numbers, so its accounting is real although no GPU is there."""
    gpu = "Device(id=n, kind='cuda', name='', arch='', uri='', physical=n, facts={'index': n})"
    node = f"Node(name='', slots=1, memory=1, software={{}}, devices=[{gpu} for n in '01'])"
    neighbour(f"(ours := Holdings(stock, {node}), theirs := Holdings(stock, {node}))")
    assert neighbour("theirs.admit('1'), ours.admit('1')") == [True, False]
    assert neighbour("ours.admit('0'), [*ours.tick(1, {}).taken_devices]") == [True, ["1"]]
    neighbour("ours.release(), theirs.release()")
    eventually(lambda: neighbour("free()").get("GPU") == 2)


def test_a_driver_of_ours_unpickles_nothing_that_a_node_returns_or_raises(neighbour, tmp_path):
    assert neighbour("answer_of(lambda: ['plain', {'a': 1.5}])") == ["plain", {"a": 1.5}]
    assert neighbour(f"answer_of(lambda path: [Trap(path)], '{tmp_path}/a')") == "refused"
    assert neighbour(f"answer_of(raising, '{tmp_path}/b')") == "refused"
    assert list(tmp_path.iterdir()) == []


def test_unmet_demand_goes_to_the_autoscaler_and_is_withdrawn(fleet, neighbour):
    job = fleet.submit(job_of(adds(1.0), target={"device": "cuda"}))
    eventually(lambda: neighbour("asked()") == [{"CPU": 1, "GPU": 1}])
    job.cancel()
    eventually(lambda: neighbour("asked()") == [])
