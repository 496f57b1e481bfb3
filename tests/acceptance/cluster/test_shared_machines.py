"""Nodes behind a firewall, with one home between them, on machines that others have filled."""

import re
import subprocess

import pytest
from lab import HEAD, RAY_TOKEN
from support import IREEFLEET, adds, job_of

pytestmark = pytest.mark.cluster

PORTS = range(21000, 21060)
FIXED = f"--ray-ports={PORTS[0]}-{PORTS[-1]}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("shared-home")


@pytest.fixture(scope="module")
def fleet(lab, home):
    """Ray takes each machine to be short of memory, and one has AMD's GPUs masked as by Slurm."""
    crowded = {"RAY_memory_usage_threshold": "0.001", "IREEFLEET_HOME": str(home)}
    lab.machine("head", IREEFLEET, "node", "--head", FIXED)
    lab.node("left", FIXED, ROCR_VISIBLE_DEVICES="2,3", **crowded)
    lab.node("right", FIXED, **crowded)
    with lab.serve(FIXED) as fleet:
        lab.await_healthy("left", "right")
        yield fleet


def test_both_nodes_work_and_neither_is_ever_lost(fleet, lab, home):
    job = fleet.submit(job_of(adds(1.0), *[{}] * 20, target={"spread": "each-device"}))
    assert {(r.node, r.outcome) for r in job.wait(120).results} == {
        ("left", "ran"),
        ("right", "ran"),
    }
    assert "node left" not in lab.server.log.read_text()
    assert len(list(home.glob("fleets/*/*/agent"))) == 2


def listening(pid):
    """The ports of that process's network which other machines can reach."""
    command = ["nsenter", f"--net=/proc/{pid}/ns/net", "ss", "--listening", "--tcp", "--numeric"]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = re.findall(r"^LISTEN +\d+ +\d+ +(\S+):(\d+)", listing, re.MULTILINE)
    return {int(port) for address, port in found if not re.search(r"127\.|\[::1\]", address)}


def test_ray_listens_only_on_the_ports_that_it_was_given(fleet, lab):
    pids = {name: machine.pid for name, machine in lab.machines.items()}
    for name, pid in (pids | {"server": lab.server.process.pid}).items():
        ports = listening(pid)
        assert ports & set(PORTS), name
        assert ports - set(PORTS) == ({6379} if name == "head" else set()), name


@pytest.mark.parametrize(
    ("ports", "said"),
    [("21000", "like 20000-20099"), ("21000-21010", "50 or more"), (FIXED[12:], "of its own")],
)
def test_a_range_that_cannot_serve_is_refused(fleet, cli, ports, said):
    refused = cli("node", "--join", HEAD, "--ray-ports", ports, env=RAY_TOKEN)
    assert (refused.returncode, said in refused.stderr) == (2, True)
