"""Calls that take an earlier call's output, or a buffer that stays on the device."""

import subprocess
import sys

import pytest
from support import CASES, job_of, only, repeat

from ireefleet import SpecError

pytestmark = pytest.mark.slow

SOURCE = CASES / "running_sum.mlir"
SUM = {"buffer": "sum"}


def linked(last="2xf32=0 25", **keys):
    calls = [
        {"function": "add", "inputs": ["2xf32=1 2", SUM], "expect": "2xf32=1 9"},
        {"function": "negate", "inputs": [{"output": 0}], "expect": "2xf32=-1 -9"},
        {"function": "add", "inputs": [{"output": 0, "call": 0}, SUM], "expect": "2xf32=4 144"},
        {"function": "negate", "inputs": ["2xf32=2 7"], "expect": "2xf32=-2 -7"},
        {"function": "add", "inputs": [{"output": 0}, SUM], "expect": last},
    ]
    return {"buffers": {"sum": "2xf32=0 1"}, "calls": calls} | keys


def test_each_case_starts_from_its_buffers_first_values_and_can_be_timed(run):
    timed = linked(benchmark={"time": 0.05})
    streamed = linked(benchmark={"time": 0.05, "mode": "streamed"})
    results = run(job_of(SOURCE, linked(), timed, streamed)).results
    assert [each.outcome for each in results] == ["passed"] * 3, results[-1].message
    assert all(each.timing for each in results[1:])


def test_buffers_stay_on_a_gpu(run, vulkan):
    assert only(run(job_of(SOURCE, linked(), target={"device": "vulkan"}))).outcome == "passed"


@pytest.mark.parametrize(("last", "status"), [("2xf32=0 25", 0), ("2xf32=0 26", 1)])
def test_reproducer_follows_the_links(fleet, run, last, status):
    result = only(run(job_of(SOURCE, linked(last))))
    assert result.outcome == ("mismatch" if status else "passed")
    repeated = repeat(fleet, result)
    assert (repeated.returncode, "leaked" in repeated.stderr) == (status, False)
    assert "call 5 (add)" in repeated.stdout


def test_shipped_script_follows_the_links(fleet_cli, run, tmp_path):
    fleet_cli("show", run(job_of(SOURCE, linked())).job, "--out=ship")
    script = tmp_path / "ship/running_sum.cpu.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout == "The outputs are right.\n", done.stderr


def test_reference_gets_its_own_outputs_and_its_own_buffer(run, tmp_path):
    (tmp_path / "ref.py").write_text(
        "def right(x, sum):\n    sum += x\n    return sum * sum\n"
        "def forgetful(x, sum):\n    return (sum + x) ** 2\n"
    )
    calls = [{"function": "add", "inputs": [each, SUM]} for each in ("2xf32=1 2", {"output": 0})]
    cases = [
        {"buffers": {"sum": "2xf32=0 1"}, "calls": calls, "reference": f"{tmp_path}/ref.py:{name}"}
        for name in ("right", "forgetful")
    ]
    results = run(job_of(SOURCE, *cases)).results
    assert [each.outcome for each in results] == ["passed", "mismatch"]


@pytest.mark.parametrize(
    ("first", "passed", "said"),
    [
        ("3xf32=1", {"output": 0}, "has the shape [3], which the input"),
        ("2xf32=1", {"output": 1}, "there is no output 1 of negate"),
        ("2xf32=1", {"output": "y"}, "there is no output 'y' of negate"),
    ],
)
def test_output_that_does_not_fit_is_refused(run, first, passed, said):
    calls = [
        {"function": "negate", "inputs": [first]},
        {"function": "add", "inputs": [passed, "2xf32=0"]},
    ]
    result = only(run(job_of(SOURCE, {"calls": calls})))
    assert (result.outcome, said in result.message) == ("error", True), result.message


@pytest.mark.parametrize(
    ("case", "said"),
    [
        ({"inputs": [{"output": 0}]}, "no call comes before this one"),
        ({"calls": [{}, {"inputs": [{"output": 0, "call": 1}]}]}, "Calls count from 0"),
        ({"inputs": [{"buffer": "sun"}], "buffers": {"sum": "2xf32=0"}}, "Did you mean 'sum'"),
        ({"inputs": [{"bufer": "sum"}]}, "Did you mean 'buffer'"),
        ({"inputs": [SUM], "buffers": {"sum": "0"}}, "a buffer needs a type"),
        ({"inputs": [SUM], "buffers": ["2xf32=0"]}, "give each a name"),
        ({"calls": [{}, {"expect": [{"output": 0}]}]}, "only an input can be"),
        ({"prompt": "Hello"}, "this is for Hugging Face models"),
    ],
)
def test_link_that_leads_nowhere_is_refused_at_submission(fleet, case, said):
    with pytest.raises(SpecError, match=said):
        fleet.submit(job_of(SOURCE, case))


def test_explanations_folder_has_a_job_with_the_same_links(fleet, run, tmp_path):
    result = only(run(job_of(SOURCE, linked("2xf32=0 26"))))
    (found,) = fleet.explain(result.id, out=tmp_path).explanations
    assert "Call 5 needs what earlier calls left on the device" in found.message
    assert only(run(f"{found.folder}/job.toml")).wrong_outputs == result.wrong_outputs
