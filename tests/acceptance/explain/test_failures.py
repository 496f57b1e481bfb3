"""Errors, crashes and hangs of IREE 3.14, buried among sound operations."""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from boards import lay_out_build, replace_program
from onnx import numpy_helper
from support import CASES, job_of

from ireefleet_workers.base.software import installed_toolchain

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


def test_a_script_takes_no_other_failure_for_that_of_a_silent_compiler(explain, repro):
    signal, frames = "!torch.vtensor<[?,2,1],f32>", "!torch.vtensor<[?,?,2,2],f32>"
    step, window = "!torch.vtensor<[],si64>", "!torch.vtensor<[2],f32>"
    found = explain(f"""func.func @main(%s: {step}, %x: {signal}, %w: {window}) -> {frames}
      attributes {{torch.onnx_meta.opset_version = 21 : si64}} {{
      %y = torch.operator "onnx.STFT"(%x, %s, %w) : ({signal}, {step}, {window}) -> {frames}
      return %y : {frames}
    }}""")
    assert "exited with 1 and no module" in Path(found.folder, "README.txt").read_text()
    assert repro(found.folder) == 1
    assert repro(found.folder, lambda copy: next(copy.glob("source/*.mlir")).unlink()) == 2


def test_a_script_that_has_no_sign_of_its_fault_says_that_it_cannot_tell(explain, repro, tmp_path):
    whole = (BURIED / "no_compile.onnx").read_bytes()
    (tmp_path / "cut.onnx").write_bytes(whole[: len(whole) // 2])
    found = explain(tmp_path / "cut.onnx")
    assert "ml_dtypes onnx\n" in Path(found.folder, "README.txt").read_text()
    tools = Path(sys.executable).parent
    assert repro(found.folder, lambda copy: (copy / "model/cut.onnx").unlink(), tools) == 2


def model_of(tmp_path, inputs, output, body, weights=""):
    text = f"""<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1, "mine" : 1]>
    net ({inputs}) => ({output} y) {weights} {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "net.onnx")
    return path


@pytest.mark.parametrize("call", ["com.microsoft.BiasGelu(a, b)", "mine.Unknown(a, b)"])
def test_a_node_whose_result_onnx_cannot_type_is_not_taken_for_its_user(explain, tmp_path, call):
    body = f"a = Neg(x) c = {call} d = Tanh(c) y = Add(d, x)"
    found = explain(model_of(tmp_path, "float[3, 8] x, float[8] b", "float[3, 8]", body))
    assert [each.op for each in found.culprits] == [call.rpartition(".")[2].partition("(")[0]]


def test_a_node_of_another_domain_that_iree_knows_compiles(run, tmp_path):
    body = "c = com.microsoft.FusedMatMul(x, w) y = Tanh(c)"
    path = model_of(tmp_path, "float[3, 8] x, float[8, 8] w", "float[3, 8]", body)
    assert run(path).results[0].outcome == "passed"


def test_neighbours_that_only_change_how_a_fault_shows_are_not_named(explain, tmp_path):
    body = """b = Shape<end = 1>(x) s = Shape<start = 1, end = 2>(x) rows = Mul(b, s)
    shape = Concat<axis = 0>(rows, eight) o = MatMul(a, q)
    t = Transpose<perm = [2, 0, 1, 3]>(o) y = Reshape(t, shape)"""
    inputs = "float[B, S, 8] x, float[B, 2, S, S] a, float[B, 2, S, 4] q"
    path = model_of(tmp_path, inputs, "float[?, 8]", body, "<int64[1] eight = {8}>")
    found = explain(path)
    assert ([each.op for each in found.culprits], found.confirmed) == (["Reshape"], True)


@pytest.mark.long
def test_a_part_that_is_only_slow_to_compile_is_not_confirmed_to_hang(explain, fleet, tmp_path):
    build = lay_out_build(tmp_path / "build")
    script = f"""has() {{ for each in *.mlir; do grep -qs "$1" "$each" && return; done; }}
    has math.sin && sleep 16 && has math.cos && sleep 100
    exec {installed_toolchain().compiler} "$@" """
    replace_program(build / "tools/iree-compile", script)
    fleet.add_toolchain("sluggish", build)
    source = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %0 = math.sin %x : tensor<4xf32>
      %1 = math.cos %0 : tensor<4xf32>
      return %1 : tensor<4xf32>
    }"""
    job = job_of(source, target={"toolchain": "sluggish"}, limits={"compile_timeout": 30})
    found = explain(job, budget=150)
    assert (found.kind, found.confirmed) == ("timeout", False)
    assert "it does end within the limit" in found.notes[-1]
