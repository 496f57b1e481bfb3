"""PyTorch modules in files and in memory, and programs that are not all plain tensors."""

import collections
import dataclasses

import numpy as np
import pytest
from services import Server
from support import job_of, only

SOURCE = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = torch.nn.Linear(4, 3), torch.nn.Dropout(0.5)

    def forward(self, x, scale):
        return self.dropout(self.linear(x)).tanh() * scale
"""


@pytest.fixture
def torch():
    import torch

    return torch


def module_of(torch, forward):
    return type("Net", (torch.nn.Module,), {"forward": forward})()


def test_a_class_in_a_file_is_exported_once_for_all_its_cases(run, tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    cases = [{"inputs": {"scale": "f32=2", "x": {"random": f"{n}x4xf32"}}} for n in (1, 6)]
    results = run(job_of(f"{tmp_path}/net.py:Net", *cases)).results
    assert [(each.outcome, each.warnings) for each in results] == [("passed", [])] * 2
    assert results[0].artifact == results[1].artifact


def test_constants_and_classes_of_the_authors_own_are_left_out_of_the_function(run, torch):
    @dataclasses.dataclass
    class Scores:
        logits: torch.Tensor
        hidden: torch.Tensor | None

    pair = collections.namedtuple("Pair", "low high")
    torch.export.register_dataclass(Scores, serialized_type_name="mine.Scores")
    torch.utils._pytree._register_namedtuple(pair, serialized_type_name="mine.Pair")

    def forward(self, x, times, flip, mask, y):
        x = (-x if flip else x) * times if mask is None else x * mask
        return Scores(x.softmax(1), None), pair(x - y, x + y), None, times

    inputs = torch.ones(2, 3), 3, True, None, torch.ones(2, 3)
    program = torch.export.export(module_of(torch, forward), inputs)
    result = only(run(job_of(program, keep_outputs=True)))
    assert result.outcome == "passed", result.message
    assert [each.name for each in result.outputs] == [
        "output 0.logits",
        "output 1.low",
        "output 1.high",
    ]


def test_an_operation_that_iree_lacks_is_decomposed_and_that_is_said(run, torch):
    module = module_of(torch, lambda self, x: (torch.diff(x), (x > 0) & (x < 0.5)))
    result = only(run(job_of(module, {"inputs": {"random": "2x9xf32"}})))
    assert result.outcome == "passed", result.message
    assert "decomposed" in result.route and "aten.diff" in result.warnings[0]


def test_one_that_cannot_be_decomposed_is_named(run, torch):
    module = module_of(torch, lambda self, x: torch.digamma(x))
    result = only(run(job_of(module, {"inputs": "3xf32=1 2 3"})))
    assert (result.outcome, result.step) == ("error", "compile") and "digamma" in result.message


def test_live_models_go_through_a_server_and_are_left_as_they_were(torch, tmp_path):
    import jax

    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(2))

        def forward(self, x):
            return self.total.add_(x) * 2

    live, x = Total(), torch.ones(2, requires_grad=True)
    with Server(tmp_path / "home", "--executor=local") as server:
        fleet = server.fleet()
        for model in (live, jax.nn.gelu):
            assert only(fleet.submit(job_of(model, {"inputs": x})).wait()).outcome == "passed"
        module = fleet.compile(live, inputs=[x])
    assert np.array([module(x), module(x)]).tolist() == [[2, 2], [4, 4]]
    assert live.training and live.total.tolist() == [0, 0]


def test_a_plain_function_that_returns_a_plain_dataclass_is_a_source(run, torch, tmp_path):
    (tmp_path / "plain.py").write_text(
        "import dataclasses, torch\n"
        "Both = dataclasses.make_dataclass('Both', ['low', 'high'])\n"
        "def split(x): return Both(x.clamp(max=0), x.relu())\n"
        "class Sized(torch.nn.Module):\n    def __init__(self, size): ...\n"
    )
    case = {"inputs": {"x": "4xf32=random"}}
    result = only(run(job_of(f"{tmp_path}/plain.py:split", case, keep_outputs=True)))
    assert [each.name for each in result.outputs] == ["output low", "output high"], result.message
    assert "Sized is a class" in only(run(job_of(f"{tmp_path}/plain.py:Sized", case))).message
    assert only(run(job_of(lambda x: torch.relu(x), case))).outcome == "passed"
