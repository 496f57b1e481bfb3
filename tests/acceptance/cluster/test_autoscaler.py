"""Ray's real autoscaler, with its fake provider, which starts each node on the head's machine."""

import json
import sys
from pathlib import Path

import pytest
from standin import Gpus, twice
from support import CASES, eventually, job_of

pytestmark = pytest.mark.cluster

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
MOST = {"cpu": 3, "gpu": 2}
ONLY_GPU_NODES_SEE_THE_GPU = """import os
if os.environ.get("RAY_NODE_TYPE_NAME") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
"""


def group(name, **resources):
    resources |= {"CPU": 1, "object_store_memory": 100_000_000}
    limits = {"min_workers": 0, "max_workers": MOST.get(name, 0)}
    return {"resources": resources, "labels": {"pool": name}, "node_config": {}} | limits


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    return Gpus(tmp_path_factory.mktemp("gpus"), 1)


@pytest.fixture(scope="module")
def fleet(lab, gpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("autoscaler")
    config = {
        "cluster_name": "test",
        "max_workers": sum(MOST.values()),
        "idle_timeout_minutes": 0.1,
        "provider": {
            # Under its own name it needs a file of defaults, which Ray's wheel lacks.
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            **dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters"), True),
            **dict.fromkeys(("disable_launch_config_check", "launch_multiple"), True),
            "head_node_id": HEAD_ID,
        },
        "available_node_types": {
            "ray.head.default": group("head") | {"resources": {"CPU": 0}},
            "cpu": group("cpu"),
            "gpu": group("gpu", GPU=1),
        },
        "head_node_type": "ray.head.default",
        "upscaling_speed": 10,
        "cluster_synced_files": [],
        **{key: {} for key in ("auth", "file_mounts")},
        **{f"{key}_commands": [] for key in ("setup", "head_setup", "worker_setup")},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "sitecustomize.py").write_text(ONLY_GPU_NODES_SEE_THE_GPU)
    lab.machine(
        "host",
        *(Path(sys.executable).with_name("ray"), "start", "--block", "--head", "--num-cpus=0"),
        *("--disable-usage-stats", "--include-dashboard=false", "--object-store-memory=100000000"),
        f"--autoscaling-config={folder / 'config.json'}",
        **gpus.environment,
        PYTHONPATH=str(folder),
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_worker_niceness="0",
        RAY_FAKE_CLUSTER="1",
        RAY_NODE_TYPE_NAME="ray.head.default",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=HEAD_ID,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID,
    )
    with lab.serve() as fleet:
        yield fleet


def pools(fleet):
    labels = [node.labels["pool"] for node in fleet.nodes() if not node.unusable]
    return {name: labels.count(name) for name in MOST}


def test_a_long_queue_grows_both_groups_to_their_maximum_and_the_nodes_go_away(fleet, gpus):
    """The label keeps the CPU's work from being what grows the group of GPUs."""
    assert pools(fleet) == {"cpu": 0, "gpu": 0}
    gpus.strike(0, "slow")
    counting = [{"inputs": ["i64=20000000"]}] * 1000
    jobs = [
        fleet.submit(job_of(twice(64), *[{}] * 50, target={"device": "cuda"})),
        fleet.submit(job_of(CASES / "count.mlir", *counting, target={"on": {"pool": "cpu"}})),
    ]
    eventually(lambda: pools(fleet) == MOST, 180, pause=0.5)
    gpus.mend(0)
    on_gpus, on_cpus = (job.wait(300).results for job in jobs)
    assert [result.outcome for result in (*on_gpus, *on_cpus)] == ["ran"] * 1050
    assert len({result.node for result in on_cpus}) == MOST["cpu"]
    eventually(lambda: fleet.nodes() == [], 120, pause=0.5)
    assert {each.outcome for job in jobs for each in fleet.logs(job.id)} == {"done"}
