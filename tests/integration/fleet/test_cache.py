import shlex
import shutil
import subprocess

import numpy as np
import pytest
from support import adds, job_of, only

from ireefleet_workers.base.software import installed_toolchain

SPEC = "module attributes {transform.with_named_sequence} {}\n"
JOB = """[[target]]
device = "vmvx"
run = false
[[program]]
source = "model.mlir"
flags = ["--iree-codegen-tuning-spec-path=tuning/spec.mlir"]
"""


@pytest.fixture
def project(tmp_path, run):
    (tmp_path / "here/tuning").mkdir(parents=True)
    for name, text in {"job.toml": JOB, "model.mlir": adds(41.0), "tuning/spec.mlir": SPEC}.items():
        (tmp_path / "here" / name).write_text(text)
    assert only(run(tmp_path / "here/job.toml")).outcome == "compiled"
    return tmp_path / "here"


def test_a_moved_project_imports_and_compiles_nothing(project, run):
    steps = run(shutil.move(project, project.with_name("there")) / "job.toml").steps
    assert (steps["import"].ran, steps["compile"].ran, steps["compile"].cached) == (0, 0, 1)


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("model.mlir", "41.0", "42.0"),
        ("tuning/spec.mlir", "{}\n", "{}\n// edited"),
        ("job.toml", "flags = [", 'flags = ["--iree-opt-level=O2", '),
        ("job.toml", "vmvx", "cpu"),
    ],
)
def test_a_changed_source_named_file_flag_or_target_compiles_again(project, run, file, old, new):
    (project / file).write_text((project / file).read_text().replace(old, new))
    assert run(project / "job.toml").steps["compile"].ran == 1


@pytest.mark.end_to_end
def test_no_cache_compiles_again_and_verify_always_runs(run):
    run(job_of(adds(1.0)))
    again, uncached = run(job_of(adds(1.0))).steps, run(job_of(adds(1.0), cache=False)).steps
    assert (again["compile"].ran, again["verify"].ran, uncached["compile"].ran) == (0, 1, 1)


def test_the_recorded_command_gives_the_very_same_bytes(fleet, run, tmp_path):
    record = fleet.artifact(only(run(job_of(adds(1.0)))).artifact)
    assert installed_toolchain().version in record.toolchain
    assert [str(function) for function in record.functions] == ["main(2xf32) -> (2xf32)"]
    (tmp_path / record.source).write_bytes(fleet.read(record.source_digest))
    _, *arguments = shlex.split(record.command)
    subprocess.run([installed_toolchain().compiler, *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "module.vmfb").read_bytes() == fleet.read(record.digest)


@pytest.mark.end_to_end
def test_a_damaged_module_is_rebuilt(fleet_home, run):
    weights = np.random.default_rng(0).random(100_000, "f4").tobytes().hex()
    job = job_of(adds(f'"0x{weights}"', "100000xf32"))
    name = only(run(job)).artifact.removeprefix("sha256:")
    for copy in fleet_home.rglob(name):
        copy.write_bytes(b"rot")
    report = run(job)
    assert (only(report).outcome, report.steps["compile"].ran) == ("ran", 1)
