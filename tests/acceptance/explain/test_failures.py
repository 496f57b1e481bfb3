"""Errors, crashes and hangs of IREE 3.14, buried among sound operations."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from support import CASES, job_of

BURIED = CASES / "explain"


def around(name, call, inputs, type):
    """The program in a file, called from between sound operations."""
    inner = (CASES / name).read_text().replace("func.func @main", "func.func private @inner")
    add = "arith.addf" if "f32" in type else "arith.addi"
    return f"""{inner}
    func.func @main({inputs}) -> {type} {{
      %a = {call}
      %b = {add} %a, %a : {type}
      %c = {add} %b, %a : {type}
      return %c : {type}
    }}"""


@pytest.mark.end_to_end
def test_a_diagnostic_about_a_lowered_operation_is_tied_to_its_node(explain, repro, rerun):
    found = explain(BURIED / "no_compile.onnx")
    (culprit,) = found.culprits
    assert (culprit.op, culprit.name, found.ops_after) == ("MaxPool", "MaxPool_51", 1)
    assert "arith.truncf" in culprit.message
    assert repro(found.folder) == 1
    assert rerun(found.folder).outcome == "error"


@pytest.mark.long
def test_a_crash_of_the_compiler_shrinks_though_its_stack_varies(explain, repro):
    flags = ["--iree-opt-level=O1", "--iree-opt-const-eval=false"]
    found = explain(job_of(BURIED / "crash.mlir", target={"flags": flags}))
    assert [(each.op, each.name) for each in found.culprits] == [("scf.forall", "%v61")]
    assert (found.ops_before, found.ops_after, found.confirmed) == (100, 1, True)
    assert found.compiles <= 25
    assert not set(flags) & set(found.flags)
    assert repro(found.folder) == 1


def test_a_fault_in_code_generation_is_cut_to_one_dispatch(explain):
    found = explain("""func.func @main(%x: tensor<4xf64>) -> tensor<4xf64> {
      %0 = arith.addf %x, %x : tensor<4xf64>
      %1 = math.sin %0 : tensor<4xf64>
      return %1 : tensor<4xf64>
    }""")
    assert [each.op for each in found.culprits] == ["math.sin"]
    assert "hal.executable" in Path(found.folder, "dispatch.mlir").read_text()
    assert "--compile-mode=hal-executable" in Path(found.folder, "issue.md").read_text()


def test_large_weights_are_left_out_where_the_fault_allows(explain, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
      main (float[1,64,8,8] x, float[1,18,6,6] offsets) => (float[1,64,6,6] y) {
        a = DeformConv(x, w, offsets)  y = Neg(a) }""")
    weight = np.random.default_rng(0).random((64, 64, 3, 3), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "net.onnx")
    found = explain(tmp_path / "net.onnx")
    assert [each.op for each in found.culprits] == ["DeformConv"]
    assert sum(path.stat().st_size for path in Path(found.folder).rglob("*.*")) < 40_000


def test_a_crash_at_run_is_shrunk_on_the_cases_own_inputs(explain, repro):
    call = "func.call @inner(%t, %i) : (tensor<4xf32>, tensor<2xi64>) -> tensor<2xf32>"
    source = around("lookup.mlir", call, "%t: tensor<4xf32>, %i: tensor<2xi64>", "tensor<2xf32>")
    found = explain(job_of(source, {"inputs": ["4xf32=1", "2xi64=0 70000000000000"]}))
    assert (found.kind, [each.op for each in found.culprits]) == ("crash", ["linalg.map"])
    assert repro(found.folder) == 1


def test_a_hang_is_shrunk(explain, repro):
    call = "func.call @inner(%x) : (tensor<i32>) -> tensor<i32>"
    source = around("spin.mlir", call, "%x: tensor<i32>", "tensor<i32>")
    found = explain(job_of(source, {"inputs": "i32=0"}, limits={"run_timeout": 1}))
    assert (found.kind, [each.op for each in found.culprits]) == ("timeout", ["scf.while"])
    assert (found.confirmed, repro(found.folder)) == (True, 1)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (CASES / "undefined_value.mlir", "cannot be taken apart"),
        (job_of(CASES / "double.mlir", {"inputs": "3xf32=1"}), "refused before it ran"),
    ],
)
def test_what_cannot_be_explained_gets_a_plain_message(explain, source, said):
    found = explain(source)
    assert (found.culprits, found.is_answered) == ([], False)
    assert said in found.message
