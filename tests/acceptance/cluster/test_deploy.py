"""Each service of deploy/, with its own command line and environment, as a process in namespaces.

This environment stands in for the images, and a stand-in driver for the GPU.
"""

import ssl
from contextlib import closing
from pathlib import Path

import pytest
import trustme
from deployment import compose_services, container_environment, image_environment, manifests, unit
from lab import RAY_TOKEN
from services import Postgres, answers
from standin import MANY, Gpus
from support import IREEFLEET, adds, eventually, job_of, only

from ireefleet import Fleet
from ireefleet_workers.base.resources import usable_cores

pytestmark = pytest.mark.cluster

BIN = Path(IREEFLEET).parent
TOKEN = "admin-secret"


class Hosts:
    """Machines that know each other by name, and each have a /var/lib of their own."""

    def __init__(self, lab, folder, *names):
        self._lab, self.folder = lab, folder
        self.address = {name: f"10.77.0.{number}" for number, name in enumerate(names, start=2)}
        lines = (f"{address} {name}\n" for name, address in self.address.items())
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n10.77.0.1 database\n{''.join(lines)}")

    def start(self, name, command, environment, volumes=(), *, has_a_gpu=False):
        steps = [f"mount --bind {self.folder}/hosts /etc/hosts", "mount -t tmpfs own /var/lib"]
        for volume, path in (each.split(":") for each in volumes):
            (self.folder / volume).mkdir(exist_ok=True)
            steps += [f"mkdir {path}", f"mount --bind {self.folder}/{volume} {path}"]
        if has_a_gpu:  # Its folder is where the image's LD_LIBRARY_PATH says that GKE mounts it.
            assert environment["LD_LIBRARY_PATH"].startswith("/usr/local/nvidia/lib64")
            environment = environment | Gpus(self.folder / "gpu", 1).environment
        environment["GRPC_DNS_RESOLVER"] = "native"  # Its own waits for DNS, and there is none.
        script = " && ".join([*steps, 'exec "$@"'])
        command = [BIN / Path(command[0]).name, *command[1:]]
        self._lab.machine(name, "sh", "-c", script, "sh", *command, **environment)

    def fleet(self, url, nodes, verify=False):
        eventually(lambda: answers(f"{url}/healthz", verify=verify), 120, pause=0.5)
        fleet = Fleet(url, token=TOKEN)
        eventually(lambda: len([n for n in fleet.nodes() if n.slots]) == nodes, 60, pause=0.5)
        assert {node.confinement.split(",")[0] for node in fleet.nodes()} == {"default"}
        return fleet


@pytest.fixture
def database(own_lab):
    with closing(Postgres("10.77.0.1", 5432, "ireefleet")) as server:
        yield server.new_database("ireefleet")


def test_composes_services_make_a_fleet_whose_nodes_share_their_locks(own_lab, database, tmp_path):
    secrets = RAY_TOKEN | {"POSTGRES_PASSWORD": "db-secret", "IREEFLEET_ADMIN_TOKEN": TOKEN}
    services = {n: each for n, each in compose_services(secrets).items() if "command" in each}
    hosts = Hosts(own_lab, tmp_path, *services)
    for name, service in services.items():
        environment = image_environment(service["image"]) | service["environment"]
        volumes = [f"volume-{each}" for each in service.get("volumes", ())]
        hosts.start(name, service["command"], environment, volumes, has_a_gpu="deploy" in service)
    with hosts.fleet(f"http://{hosts.address['server']}:8340", nodes=2) as fleet:
        results = fleet.submit(MANY).wait(120).results
        assert {(result.node, result.outcome) for result in results} == {("gpu-1", "passed")}
        assert sum(node.slots for node in fleet.nodes()) <= max(2, usable_cores())
    for name in ("cpu", "gpu"):
        assert not list(own_lab.machines[name].path("tmp").glob("*.lock"))
    assert (tmp_path / "volume-locks/ireefleet-cpu.lock").exists()


def test_the_manifests_pods_make_a_fleet(own_lab, database, tmp_path):
    """The commands of Ray's pods are those that KubeRay's operator would make."""
    secret = {"ray-token": "ray-secret", "admin-token": TOKEN, "database": database}
    spec = manifests()["RayCluster"]["spec"]
    groups = {"ireefleet-head-svc": spec["headGroupSpec"]}
    groups |= {group["groupName"]: group for group in spec["workerGroupSpecs"]}
    hosts = Hosts(own_lab, tmp_path, *groups, "server")
    for name, group in groups.items():
        (container,) = group["template"]["spec"]["containers"]
        gpus = container["resources"]["limits"].get("nvidia.com/gpu", "0")
        parameters = {"num-cpus": "1", "num-gpus": gpus, "object-store-memory": 100_000_000}
        if "labels" in group:
            parameters["labels"] = ",".join(map("=".join, group["labels"].items()))
        role = "--address=ireefleet-head-svc:6379" if "groupName" in group else "--head"
        options = (
            f"--{key}={value}" for key, value in (parameters | group["rayStartParams"]).items()
        )
        command = ["ray", "start", "--block", role, *options]
        hosts.start(name, command, container_environment(container, secret), has_a_gpu=gpus != "0")
    (server,) = manifests()["Deployment"]["spec"]["template"]["spec"]["containers"]
    hosts.start("server", server["command"], container_environment(server, secret))
    with hosts.fleet(f"http://{hosts.address['server']}:8340", nodes=2) as fleet:
        assert fleet.submit(MANY).wait(120).exit_status == 0
        labelled = job_of(adds(1.0), target={"on": {"pool": "cpu"}})
        assert only(fleet.submit(labelled).wait(120)).node == "cpu"


def test_systemds_units_make_a_fleet(own_lab, tmp_path, monkeypatch):
    hosts, authority = Hosts(own_lab, tmp_path, "head", "node", "server"), trustme.CA()
    certificate = authority.issue_cert(hosts.address["server"])
    certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(trusted))
    for name in hosts.address:
        command, environment = unit(name, {"HEAD": "head"})
        command = [word.replace("/etc/ireefleet", str(tmp_path)) for word in command]
        hosts.start(name, command, environment | {"IREEFLEET_ADMIN_TOKEN": TOKEN})
    verify = ssl.create_default_context(cafile=trusted)
    with hosts.fleet(f"https://{hosts.address['server']}:8340", nodes=1, verify=verify) as fleet:
        assert only(fleet.submit(job_of(adds(1.0))).wait(120)).outcome == "ran"
