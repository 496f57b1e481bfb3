"""`dynamic` as a contract, and one model as another's reference."""

import onnx
import pytest
from support import job_of, only

pytestmark = pytest.mark.slow


def model(path, signature, nodes):
    text = f'<ir_version: 8, opset_import: ["": 17]> main {signature} {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def tanh(path, sizes):
    return model(path, f"(float[{sizes}] x) => (float[{sizes}] y)", "y = Tanh(x)")


def test_one_module_is_checked_at_small_odd_and_large_sizes(run, tmp_path):
    job = job_of(tanh(tmp_path / "a.onnx", "n, m"), program={"dynamic": True}, keep_outputs=True)
    results = run(job).results
    assert [(each.case, each.outcome, each.outputs[0].type) for each in results] == [
        ("main[small]", "passed", "1x1xf32"),
        ("main[odd]", "passed", "3x15xf32"),
        ("main[large]", "passed", "4x128xf32"),
    ]
    assert len({each.artifact for each in results}) == 1


def test_fixed_sizes_break_the_contract_unless_the_axes_are_named(fleet_cli, tmp_path):
    tanh(tmp_path / "a.onnx", "1, 4")
    (refused,) = fleet_cli.json("run", "a.onnx", "--dynamic")["results"]
    assert (refused["outcome"], "--dynamic-axes x=0" in refused["message"]) == ("error", True)
    opened = fleet_cli.json("run", "a.onnx", "--dynamic-axes=x=0")["results"]
    assert [each["outcome"] for each in opened] == ["passed"] * 3
    (misspelt,) = fleet_cli.json("run", "a.onnx", "--dynamic-axes=xx=0")["results"]
    assert "Did you mean 'x'" in misspelt["message"]


def test_what_only_compiles_pinned_says_so_and_fails_the_contract(fleet_cli, tmp_path):
    model(
        tmp_path / "a.onnx", "(float[n, c, h, w] x) => (float[n, c, h, w] y)", "y = LRN<size=3>(x)"
    )
    done = fleet_cli("run", "a.onnx", "--input=2x3x4x4xf32=random", "--out=ship")
    assert (done.returncode, "pinned to" in done.stdout.lower()) == (0, True), done.stdout
    assert "pinned" in next((tmp_path / "ship").glob("*.py")).read_text()
    results = fleet_cli.json("run", "a.onnx", "--dynamic")["results"]
    assert {(each["outcome"], each["artifact"]) for each in results} == {("error", None)}
    assert "LRN needs a fixed size" in results[0]["message"]


def test_another_model_is_the_reference(fleet_cli, tmp_path):
    tanh(tmp_path / "f32.onnx", "2, 64")
    signature = "(float16[2, 64] x) => (float16[2, 64] y)"
    model(tmp_path / "f16.onnx", signature, "y = Tanh(x)")
    model(tmp_path / "other.onnx", signature, "y = Sin(x)")
    results = fleet_cli.json("run", "f16.onnx", "other.onnx", "--reference=f32.onnx")["results"]
    assert [each["outcome"] for each in results] == ["passed", "mismatch"]


def test_a_reference_of_another_shape_is_no_verdict_on_iree(run, tmp_path):
    reference = {"source": str(tanh(tmp_path / "wide.onnx", "2, 5"))}
    result = only(run(job_of(tanh(tmp_path / "a.onnx", "2, 4"), program={"reference": reference})))
    assert (result.outcome, result.step) == ("error", "reference")
    assert "The reference, wide.onnx" in result.message


def test_a_size_that_the_graph_itself_fixes_is_put_down_to_its_node(run, tmp_path):
    nodes = "s = Constant<value_ints=[1, 8]>() [flatten] y = Reshape(x, s)"
    path = model(tmp_path / "a.onnx", "(float[n, 2, 4] x) => (float[1, 8] y)", nodes)
    small, odd, _ = run(job_of(path, program={"dynamic": True})).results
    assert (small.outcome, odd.outcome, odd.warnings) == ("passed", "error", [])
    assert "flatten" in odd.message and "drop `dynamic`" in odd.message
