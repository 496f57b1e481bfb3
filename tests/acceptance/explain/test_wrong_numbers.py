"""The faults are IREE 3.14's own, or are planted in the real compiler by a rewrite pattern."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from support import CASES, job_of, only

BURIED = CASES / "explain"
PLANTING = "--iree-preprocessing-pdl-spec-filename="
DROPS_A_TRANSPOSE = {"flags": [f"{PLANTING}{BURIED / 'drops_a_transpose.pdl.mlir'}"]}
SWAPS_A_SINE = {"name": "odd", "flags": [f"{PLANTING}{BURIED / 'swaps_a_sine.pdl.mlir'}"]}
WITH_A_SINE = """
func.func private @wave(%x: tensor<4xf32>) -> tensor<4xf32> {
  %sine = math.sin %x : tensor<4xf32>
  return %sine : tensor<4xf32>
}
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = arith.addf %x, %x : tensor<4xf32>
  %1 = func.call @wave(%0) : (tensor<4xf32>) -> tensor<4xf32>
  %2 = arith.mulf %1, %x : tensor<4xf32>
  return %2 : tensor<4xf32>
}"""
X = np.float32([0.1, 0.2, 0.3, 0.4])


@pytest.fixture
def model(tmp_path):
    def save(text):
        parsed = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]>\n{text}')
        onnx.save(parsed, path := tmp_path / "net.onnx")
        return path

    return save


def named(found):
    return [(each.op, each.name) for each in found.culprits]


def test_the_one_wrong_node_is_named_and_its_folder_shows_the_fault(explain, repro, rerun):
    found = explain(BURIED / "zero_pivot.onnx")
    assert named(found) == [("Det", "Det_42")]
    assert (found.ops_before, found.ops_after, found.confirmed) == (84, 1, True)
    assert found.compiles <= 6
    assert [each.name for each in found.errors if each.is_wrong] == ["Det Det_42"]
    assert Path(found.folder).name == "zero_pivot.cpu"
    assert "onnx.Det" in Path(found.folder, "issue.md").read_text()
    assert repro(found.folder) == 1
    assert rerun(found.folder).outcome == "mismatch"

    def swap_the_rows(copy):  # Without a zero in the corner, IREE is right.
        np.fromfile(copy / "input_0.bin", "f4").reshape(2, 2)[::-1].tofile(copy / "input_0.bin")
        (-np.fromfile(copy / "expected_0.bin", "f4")).tofile(copy / "expected_0.bin")

    assert repro(found.folder, swap_the_rows) == 0
    assert repro(found.folder, path="/nowhere") == 2
    assert repro(found.folder, lambda copy: (copy / "input_0.bin").unlink()) == 2


def test_wrong_numbers_are_explained_and_chance_is_no_failure(fleet, run, model):
    drawing = model("main (float[9] x) => (float[9] y) { r = RandomUniformLike(x)  y = Add(x, r) }")
    report = run(BURIED / "zero_pivot.onnx", drawing)
    assert [named(each) for each in fleet.explain(report.job).explanations] == [[("Det", "Det_42")]]
    assert "depends on random numbers (RandomUniformLike)" in report.results[1].message


def test_a_fault_does_not_hide_a_later_one(explain):
    found = explain(BURIED / "two_faults.onnx")
    assert [op for op, _ in named(found)] == ["SoftmaxCrossEntropyLoss", "Det"]
    assert (found.ops_after, found.confirmed) == (2, True)


def test_operations_that_are_wrong_only_together_are_named_together(explain, model, repro):
    path = model("""main (float[4,4] x, float[4,4] w) => (float[4,4] y) {
      a = Tanh(x)  alone = Transpose(a)  b = Add(alone, w)
      product = MatMul(b, w)  turned = Transpose(product)
      c = Tanh(turned)  y = MatMul(c, w) }""")
    found = explain(job_of(path, target=DROPS_A_TRANSPOSE))
    assert named(found) == [("MatMul", "product"), ("Transpose", "turned")]
    assert (found.ops_after, found.confirmed) == (2, True)
    assert any(flag.startswith(PLANTING) for flag in found.flags)
    assert repro(found.folder) == 1


def test_rounding_that_builds_up_blames_nothing_and_its_tolerance_passes(explain, model, run):
    layers = "\n".join(f"m{n} = MatMul(t{n}, w)  t{n + 1} = Tanh(m{n})" for n in range(24))
    path = model(f"main (float[8,64] t0, float[64,64] w) => (float[8,64] t24) {{ {layers} }}")
    found = explain(path)
    assert (found.culprits, found.is_answered) == ([], True)
    errors = [each.error for each in found.drift]
    assert len(errors) > 1 and errors == sorted(errors)
    assert only(run(job_of(path, program=found.tolerance))).outcome == "passed"


def test_shapes_and_branches_are_cut_with_what_they_need(explain, model):
    path = model("""main (float[N,4] x, bool go) => (float[N,4] y) {
      size = Shape(x)  flat = Constant<value=int64[1] {-1}>()
      row = Reshape(x, flat)  back = Reshape(row, size)
      chosen = If(go) <
        then_branch = yes () => (float[N,4] r) { r = Abs(back) },
        else_branch = no () => (float[N,4] s) { s = Mul(back, back) }>
      most = Constant<value_float=250.0>()
      scaled = Mul(chosen, most)  bytes = Cast<to=2>(scaled)  y = Cast<to=1>(bytes) }""")
    case = {"inputs": [{"random": "3x4xf32"}, "i1=1"]}
    found = explain(job_of(path, case, target={"arch": "generic"}))  # It is right with AVX-512.
    assert (named(found), found.notes) == ([("Cast", "bytes")], [])


def test_a_wrong_expectation_is_not_blamed_on_iree(explain, model):
    path = model("main (float[2] x) => (float[2] y) { a = Add(x, x)  y = Neg(a) }")
    found = explain(job_of(path, {"inputs": "2xf32=1 2", "expect": "2xf32=2 4"}))
    assert (found.culprits, found.is_answered) == ([], False)
    assert "IREE agrees with onnxruntime" in found.message


def test_mlir_is_held_against_a_target_that_gets_it_right(explain, repro):
    case = {"inputs": [X], "expect": [np.sin(2 * X) * X]}
    found = explain(job_of(WITH_A_SINE, case, target=SWAPS_A_SINE))
    assert (named(found), found.reference) == ([("math.sin", "%sine")], "cpu at O0")
    assert repro(found.folder) == 1


def test_where_no_target_gets_mlir_right_that_is_said(explain):
    found = explain(job_of(WITH_A_SINE, {"inputs": [X], "expect": [X]}))
    assert (found.culprits, found.is_answered) == ([], False)
    assert "No target gives the expected outputs" in found.message


def test_a_disagreement_is_explained_on_the_side_that_is_wrong(explain):
    found = explain(job_of(WITH_A_SINE, {"inputs": [X]}, target=[{"device": "vmvx"}, SWAPS_A_SINE]))
    assert (found.kind, found.target, named(found)) == ("disagreed", "odd", [("math.sin", "%sine")])
