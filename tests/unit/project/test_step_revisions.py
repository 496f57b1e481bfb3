"""A key holds a step's revision and none of our source, so the revision must follow the code."""

import json
import runpy
from types import SimpleNamespace

import pytest
from support import ROOT

tool = SimpleNamespace(**runpy.run_path(ROOT / "tools/step_revisions.py"))
SOURCES = tool.read_sources()


def steps_changed_by(edits):
    before, after = tool.describe(SOURCES), tool.describe(SOURCES | edits)
    return {step for step in before if before[step] != after[step]}


def test_no_change_of_a_steps_code_is_left_undecided():
    assert tool.describe(SOURCES) == json.loads(tool.RECORD.read_text()), "Run: make revisions"


def test_comments_and_docstrings_change_no_step():
    name = "ireefleet_workers.steps.compiling"
    reworded = SOURCES[name].replace("Compile a source to a module.", "Build it.")
    assert reworded != SOURCES[name]
    assert not steps_changed_by({name: f"# A remark.\n{reworded}"})


@pytest.mark.parametrize(
    ("module", "constant", "changed", "kept"),
    [
        ("ireefleet_jobs.tensors.comparison", "_STOCK_THRESHOLDS", "compare", "compile"),
        ("ireefleet_workers.attempts.compiler", "MODULE_FILE", "compile", "reference"),
        ("ireefleet_workers.frontends.tensorflow.lowering", "_ADDED", "import", "compile"),
    ],
)
def test_a_change_of_code_is_laid_to_the_steps_that_reach_it(module, constant, changed, kept):
    steps = steps_changed_by({module: f"{SOURCES[module]}\n{constant} = 2\n"})
    assert changed in steps
    assert kept not in steps
