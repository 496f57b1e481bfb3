"""The distribution, installed outside the checkout. Its dependencies come from this environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import CASES, ROOT

from ireefleet.bundle.packages import PYTHONS


def call(*command, cwd):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True, capture_output=True)


def wheel(tmp_path):
    call(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    return next(tmp_path.glob("*.whl"))


def git_url(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT, repository, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "all"]):
        call("git", *command, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_runs_beside_a_users_own_jobs_and_workers(cli, tmp_path, package):
    venv.create(environment := tmp_path / "environment", symlinks=True)
    # As a plain path, which brings the dependencies but not the checkout's editable install.
    site = next(environment.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = environment / "bin/python"
    options = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    call(python, "-m", "pip", "install", *options, package(tmp_path), cwd=tmp_path)
    assert {"ireefleet", "ireefleet_jobs", "ireefleet_workers"} <= {p.name for p in site.iterdir()}

    (tmp_path / "workers").mkdir()
    for name in ("jobs.py", "workers/__init__.py", "ray.py", "numpy.py"):
        (tmp_path / name).write_text("raise SystemExit('a module of the user was imported')")
    case = ("--input", "2xf64=1 2", "--expect", "2xf64=2 4")
    ran = cli("run", CASES / "double.mlir", *case, program=environment / "bin/ireefleet")
    assert ran.returncode == 0, ran.stderr
    assert "1 passed" in ran.stdout


@pytest.mark.parametrize("python", PYTHONS)
def test_what_make_installs_resolves_on_each_python(python):
    """With uv, since pip reads the markers of requirements for its own Python alone."""
    extras = [f"--extra={name}" for name in ("tf", "onnx", "tflite", "postgres", "s3", "dev")]
    options = ["--only-binary=:all:", "--constraint=constraints.txt", "--no-cache"]
    options += ["--system-certs", "--no-python-downloads"]
    command = [sys.executable, "-m", "uv", "pip", "compile", f"--python-version={python}"]
    resolved = subprocess.run(
        [*command, *options, *extras, "pyproject.toml"], cwd=ROOT, capture_output=True, text=True
    )
    assert resolved.returncode == 0, resolved.stderr
    assert "\ntensorflow==" in resolved.stdout
