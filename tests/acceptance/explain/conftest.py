import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import only


@pytest.fixture
def explain(fleet, run, tmp_path):
    """Run something that fails, and give its one explanation."""

    def explained(source, **options):
        report = run(source)
        assert report.exit_status == 1, report.results
        (found,) = fleet.explain(report.job, out=tmp_path / "out", **options).explanations
        assert found.result in [result.id for result in report.results]
        return found

    return explained


@pytest.fixture
def repro(tmp_path):
    """The status of a folder's script, in a copy, with nothing on the PATH but the stock tools."""
    (tools := tmp_path / "tools").mkdir()
    for name in ("iree-compile", "iree-run-module"):
        (tools / name).symlink_to(Path(sys.executable).with_name(name))
    (tools / "timeout").symlink_to(shutil.which("timeout"))

    def status_of(folder, change=lambda copy: None, path=tools):
        copy = shutil.copytree(folder, tmp_path / f"copy {len([*tmp_path.iterdir()])}")
        change(copy)
        done = subprocess.run([copy / "repro.sh"], env={"PATH": str(path)}, capture_output=True)
        return done.returncode

    return status_of


@pytest.fixture
def rerun(run):
    """The result of running a folder as a source, as `bisect` does."""
    return lambda folder: only(run(folder))
