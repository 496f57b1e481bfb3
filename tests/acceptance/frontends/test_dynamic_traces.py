"""PyTorch and JAX models at open sizes, and with cases that they refuse."""

import copy

import pytest
import torch
from support import job_of, only

from ireefleet import SpecError
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.frontends.jax import save_function
from ireefleet_workers.frontends.torch.exporting import export
from ireefleet_workers.frontends.torch.lowering import user_inputs
from ireefleet_workers.runner.wire import RefusedError

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x):
        return self.linear(x).tanh()

def by_parity(x):
    return x * 2 if x.shape[0] % 2 else x + 1
"""
SIZES = ["main[small]", "main[odd]", "main[large]"]


def module_of(forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def shapes_of(module, dynamic, *types):
    program = export(module, [tuple(map(TensorType.parse, types))], dynamic)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    return [
        [size if isinstance(size, int) else None for size in values[each.name].shape]
        for each in user_inputs(program)
    ]


def test_the_axes_that_a_model_leaves_open_are_found():
    convolution = torch.nn.Conv1d(3, 2, 3)
    assert shapes_of(convolution, True, "1x3x8xf32") == [[None, 3, None]]
    assert shapes_of(convolution, {"input": (0,)}, "1x3x8xf32") == [[None, 3, 8]]


def sums_its_rows(self, x):
    return sum(x[row] for row in range(x.shape[0]))


def branches_on_its_length(self, x):
    return x * 2 if x.shape[0] > 6 else x


def cuts_long_rows(self, x):
    return (x[:, :256] if x.shape[1] > 256 else x).sum(1)


def branches_on_a_few(self, x):
    return x * 2 if x.shape[0] < 3 else x


def branches_on_one_size(self, x):
    return x * 2 if x.shape[0] == 100 else x


def branches_on_its_count(self, x):
    return x * 2 if x.numel() // 1000 > 7 else x


@pytest.mark.parametrize(
    ("forward", "line"),
    [
        (sums_its_rows, "range"),
        (branches_on_its_length, "> 6"),
        (cuts_long_rows, "> 256"),
        (branches_on_a_few, "< 3"),
        (branches_on_one_size, "== 100"),
        (branches_on_its_count, "> 7"),
    ],
)
def test_code_that_needs_a_fixed_size_is_named_by_its_line(forward, line):
    said = rf"{line}.*`, at test_dynamic_traces.py:\d+, needs a fixed size"
    with pytest.raises(RefusedError, match=said):
        shapes_of(module_of(forward), True, "4x3xf32")


def test_a_branch_on_a_size_of_one_is_found_though_no_trace_records_it(tmp_path):
    def forward(x):
        return x * 2 if x.shape[0] == 1 else x + 1

    module = module_of(lambda self, x: forward(x))
    one, five = ((TensorType.parse(f"{size}x3xf32"),) for size in (1, 5))
    with pytest.raises(RefusedError, match="treats a size of 1 apart"):
        export(module, [five], dynamic=True)
    with pytest.raises(RefusedError, match="does not hold for 1x3xf32"):
        export(module, [one, five])
    with pytest.raises(RefusedError, match="treats 1x3xf32 apart"):
        save_function(forward, [five], True, tmp_path / "f.jaxexport")


@pytest.mark.parametrize(
    ("is_special", "size"),
    [(lambda n: n == 100, 100), (lambda n: n // 2 == 45, 90), (lambda n: n in {16, 32}, 16)],
)
def test_a_jax_branch_on_any_one_size_is_found(tmp_path, is_special, size):
    def function(x):
        return x * 2 if is_special(x.shape[0]) else x + 1

    with pytest.raises(RefusedError, match=f"treats {size}x3xf32 apart"):
        save_function(function, [(TensorType.parse("5x3xf32"),)], True, tmp_path / "f.jaxexport")


@pytest.mark.parametrize("size", [1, 4])
def test_a_live_module_whose_cases_take_different_branches_is_refused(run, size):
    module = module_of(lambda self, x: x * 2 if x.shape[0] == size else x + 1)
    with pytest.raises(SpecError, match=f"does not hold for {size}x3xf32"):
        run(job_of(module, *({"inputs": f"{n}x3xf32=random"} for n in (size, 5))))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    return f"{tmp_path}/net.py"


def test_one_bad_case_fails_no_other(run, source):
    cases = [{"inputs": f"{shape}xf32=random"} for shape in ("2x4", "2x5", "3x4")]
    results = run(job_of(f"{source}:Net", *cases)).results
    assert [each.outcome for each in results] == ["passed", "error", "passed"]
    assert results[0].artifact == results[2].artifact


def test_cases_that_take_different_branches_each_get_a_module(run, source):
    cases = [{"inputs": f"{size}xf32=random"} for size in (4, 5)]
    even, odd = run(job_of(f"{source}:by_parity", *cases)).results
    assert (even.outcome, odd.outcome) == ("passed", "passed"), even.message
    assert ["4xf32" in even.pinned_to, "5xf32" in odd.pinned_to] == [True, True]


def test_a_live_module_is_checked_at_other_sizes(fleet):
    report = fleet.verify(torch.nn.Linear(4, 3), inputs=[torch.ones(2, 4)], dynamic=True)
    assert [each.case for each in report.results][1:] == SIZES
    assert {(each.artifact, each.pinned_to) for each in report.results} == {
        (report.results[0].artifact, None)
    }


def test_a_module_in_memory_is_the_reference_of_its_half_precision_copy(fleet):
    full = torch.nn.Linear(8, 4)
    half, x = copy.deepcopy(full).half(), torch.ones(2, 8).half()
    assert fleet.verify(half, inputs=[x], reference=full)


def test_a_jax_function_gets_a_symbolic_batch(run, tmp_path):
    (tmp_path / "f.py").write_text("import jax\ndef f(x): return jax.nn.softmax(x)")
    job = job_of(f"{tmp_path}/f.py:f", {"inputs": "2x5xf32=random"}, program={"dynamic": True})
    results = run(job).results
    assert [each.outcome for each in results] == ["passed"] * 4, results[-1].message
    assert len({each.artifact for each in results}) == 1


def test_an_export_under_another_suffix_runs_and_its_relatives_are_named(run, fleet_cli, tmp_path):
    layer = torch.nn.Linear(4, 3)
    with (tmp_path / "exported.pt").open("wb") as file:
        torch.export.save(torch.export.export(layer, (torch.ones(2, 4),)), file)
    assert only(run(tmp_path / "exported.pt")).outcome == "passed"
    torch.save(layer.state_dict(), tmp_path / "weights.pth")
    torch.save(layer.state_dict(), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.jit.trace(layer, torch.ones(2, 4)).save(tmp_path / "script.pt")
    for name, kind in [("weights.pth", "state"), ("old.pt", "state"), ("script.pt", "TorchScript")]:
        done = fleet_cli("run", name)
        assert (done.returncode, kind in done.stderr) == (2, True), done.stderr

    (tmp_path / "load.py").write_text(
        "import torch\nnet = torch.nn.Linear(4, 3)\nnet.load_state_dict(torch.load('weights.pth'))"
    )
    done = fleet_cli("run", "load.py:net", "--files=weights.pth", "--input=2x4xf32=random")
    assert done.returncode == 0, done.stdout
