import runpy
import shutil
from types import SimpleNamespace

import pytest
from support import EXAMPLES, job_of, only


@pytest.fixture(scope="session")
def export():
    """The examples' own functions that write model files."""
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "frontends/export.py")))


@pytest.fixture
def example(tmp_path, run, export):
    """Run one of the example job files, after exporting the models that it names."""

    def run_example(name, *models):
        folder = shutil.copytree(
            EXAMPLES / "frontends", tmp_path / "example", ignore=lambda *_: ["built"]
        )
        (folder / "built").mkdir()
        for model in models:
            export.EXPORTS[model](folder / "built")
        return run(folder / f"{name}.toml")

    return run_example


@pytest.fixture
def altered(run):
    """The result of holding an altered model to what the original passed with."""

    def check(original, make_altered, inputs):
        good = only(run(job_of(original, {"inputs": inputs}, keep_outputs=True)))
        assert (good.outcome, good.warnings) == ("passed", []), good.message
        return only(run(job_of(make_altered(), {"inputs": inputs, "expect": good.arrays})))

    return check
