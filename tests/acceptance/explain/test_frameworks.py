import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import job_of


def tokens(shape):
    ids = {"random": f"{shape}xi64", "low": 1000, "high": 30000}
    masks = {"attention_mask": f"{shape}xi64=1", "token_type_ids": f"{shape}xi64=0"}
    return {"inputs": {"input_ids": ids, **masks}}


def minilm(file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")


@pytest.fixture
def exported(tmp_path):
    import torch

    def export(in_the_middle):
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.before, self.after = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
                self.norm = torch.nn.LayerNorm(8)

            def forward(self, x):
                x = self.norm(self.before(x)).relu_()
                largest, _ = x.max(dim=1, keepdim=True)
                return self.after(in_the_middle(torch, x + largest)).tanh()

        torch.manual_seed(0)
        program = torch.export.export(Net().eval(), (torch.ones(8, 8),))
        torch.export.save(program, path := tmp_path / "net.pt2")
        return path

    return export


def test_a_wrong_pytorch_operation_is_named_by_its_fx_node(explain, exported, repro):
    def with_a_zero_pivot(torch, x):
        return x + torch.linalg.det(x[:2, :2] * torch.tensor([[0.0, 1.0], [1.0, 1.0]]))

    found = explain(exported(with_a_zero_pivot))
    (culprit,) = found.culprits
    assert (culprit.op, culprit.name) == ("aten.linalg_det.default", "linalg_det")
    assert (found.confirmed, found.notes, repro(found.folder)) == (True, [], 1)


@pytest.mark.long
def test_a_pytorch_operation_that_does_not_compile_is_named(explain, exported, repro):
    found = explain(exported(lambda torch, x: torch.lgamma(x + 1)))
    assert [each.name for each in found.culprits] == ["lgamma"]
    assert (found.ops_after, repro(found.folder)) == (1, 1)


@pytest.mark.long
def test_a_fault_planted_in_minilm_is_the_only_one_named(explain, tmp_path):
    model = onnx.load(minilm("model.onnx"))
    graph = model.graph
    place = [index for index, node in enumerate(graph.node) if node.op_type == "Erf"][3]
    result, graph.node[place].output[0] = graph.node[place].output[0], "erf"
    constants = {
        "starts": np.int64([0, 0, 0]),
        "ends": np.int64([1, 2, 2]),
        "square": np.int64([2, 2]),
        "no_pivot": np.float32([[0, 1], [1, 1]]),
    }
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in constants.items())
    planted = [
        helper.make_node("Slice", ["erf", "starts", "ends"], ["corner"]),
        helper.make_node("Reshape", ["corner", "square"], ["matrix"]),
        helper.make_node("Mul", ["matrix", "no_pivot"], ["masked"]),
        helper.make_node("Det", ["masked"], ["det"], name="planted"),
        helper.make_node("Add", ["erf", "det"], [result]),
    ]
    for offset, node in enumerate(planted, start=1):
        graph.node.insert(place + offset, node)
    onnx.save(model, tmp_path / "planted.onnx")
    found = explain(job_of(tmp_path / "planted.onnx", tokens("1x8")))
    assert ([each.name for each in found.culprits], found.confirmed) == (["planted"], True)


@pytest.mark.long
def test_quantized_minilm_has_no_culprit(explain):
    # With so many tokens, some value is sure to lie at the edge between two quantized steps.
    found = explain(job_of(minilm("model_quantized.onnx"), tokens("8x64")))
    assert (found.culprits, found.is_answered) == ([], True), found.message
    assert found.drift and found.tolerance
