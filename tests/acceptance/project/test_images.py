"""The Dockerfile's steps, run in a chroot, and then a job in what they built.

A minimal Debian with its own Python stands in for the base image.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from deployment import image_environment, image_steps
from standin import FOLDER, Gpus
from support import ROOT, require

pytestmark = pytest.mark.images

PATH = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"}
TO_REACH_PACKAGES = ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
MOUNTS = (
    'mount --rbind /dev "$0/dev" && mount -t proc proc "$0/proc" && mount --rbind /sys "$0/sys" && '
    'exec chroot "$@"'
)


def inside(root, script, environment, *, user="0", apart=()):
    command = ["unshare", "--mount", "--pid", "--fork", *apart, "sh", "-c"]
    prelude = "ip link set lo up && " if apart else ""
    chroot = [f"--userspec={user}:{user}", root, "sh", "-ec", script]
    subprocess.run([*command, prelude + MOUNTS, root, *chroot], env=PATH | environment, check=True)


def build(root, steps):
    environment = {k: v for k, v in os.environ.items() if k in ("PIP_CERT", "PIP_INDEX_URL")}
    for word, rest in steps:
        if word in ("ARG", "ENV"):
            environment |= [rest.split("=", 1)]
        elif word == "COPY":
            ignored = [
                line.rpartition("/")[2] for line in (ROOT / ".dockerignore").read_text().split()
            ]
            shutil.copytree(
                ROOT, f"{root}{rest.split()[1]}", ignore=shutil.ignore_patterns(*ignored)
            )
        elif word == "RUN":
            inside(root, rest, environment)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    require(os.geteuid() == 0 and shutil.which("debootstrap"), "root, and debootstrap")
    root = tmp_path_factory.mktemp("base")
    root.chmod(0o755)
    packages = "--include=python3-venv,ca-certificates"
    subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
    for path in TO_REACH_PACKAGES:
        shutil.copyfile(path, f"{root}{path}")
    inside(root, "python3 -m venv /usr/local", {})
    build(root, image_steps("base"))
    yield root
    shutil.rmtree(root)


@pytest.mark.parametrize(("image", "target"), [("cpu", "vulkan"), ("gpu", "cuda")])
def test_an_image_builds_and_its_user_runs_jobs_in_it(base, tmp_path, image, target):
    subprocess.run(["cp", "-a", base, root := tmp_path / "root"], check=True)
    build(root, steps := image_steps(image)[len(image_steps("base")) :])
    if image == "gpu":  # Where GKE mounts the driver.
        library = Path(Gpus(tmp_path / "gpus", 1).environment["LD_LIBRARY_PATH"])
        shutil.copytree(library, root / "usr/local/nvidia/lib64")
    script = f"""
        wget --version >/dev/null && ray kuberay-autoscaler --help >/dev/null
        touch /var/lib/ireefleet-locks/writable
        ireefleet run /source/{FOLDER.relative_to(ROOT)}/many.toml --target {target}
        ireefleet run /source/jobs/examples/frontends/keras.toml
    """
    environment = image_environment(image) | {"HOME": "/home/ireefleet"}
    inside(root, script, environment, user=dict(steps)["USER"], apart=["--net"])
    assert (root / "var/lib/ireefleet/fleet.db").stat().st_uid == 1000
    shutil.rmtree(root)
