"""Our own inputs prove something, and a sound answer to them passes."""

import json

import numpy as np
import onnx.parser
import pytest
from support import CASES, adds, job_of, only, repeat

INPUTS = CASES / "inputs"
SQRT = """func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
  %two = arith.constant dense<2.0> : tensor<8xf32>
  %less = arith.subf %x, %two : tensor<8xf32>
  %0 = math.sqrt %less : tensor<8xf32>
  return %0 : tensor<8xf32>
}"""
DOUBLES_N_TIMES = """func.func @main(%x: tensor<2xf32>, %n: tensor<i32>) -> tensor<2xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %count = tensor.extract %n[] : tensor<i32>
  %end = arith.index_cast %count : i32 to index
  %0 = scf.for %i = %zero to %end step %one iter_args(%y = %x) -> tensor<2xf32> {
    %next = arith.addf %y, %y : tensor<2xf32>
    scf.yield %next : tensor<2xf32>
  }
  return %0 : tensor<2xf32>
}"""


@pytest.fixture
def model(tmp_path):
    def write(name, signature, body):
        text = f'<ir_version: 8, opset_import: ["": 17]> net {signature} {{ {body} }}'
        onnx.save(onnx.parser.parse_model(text), tmp_path / f"{name}.onnx")
        return tmp_path / f"{name}.onnx"

    return write


@pytest.fixture
def reference(tmp_path):
    def write(formula):
        path = tmp_path / f"ref{len(list(tmp_path.glob('ref*')))}.py"
        path.write_text(f"import numpy as np\ndef f(x, n=None): return {formula}\n")
        return {"reference": f"{path}:f"}

    return write


def constant(value, type="float"):
    return f"Constant <value = {type} {{{value}}}> ()"


def test_inputs_are_found_on_which_the_reference_is_finite(run, reference):
    cases = (reference("np.sqrt(x - 2)"), reference("np.log(x - 2)"))
    right, other_formula = run(job_of(SQRT, *cases)).results
    assert (right.outcome, other_formula.outcome) == ("passed", "mismatch")
    assert "floats from [4, 16)" in right.warnings[0]


def test_inputs_that_the_user_chose_stay_and_prove_nothing_if_all_is_nan(run, reference):
    cases = (
        {"inputs": [{"random": "8xf32", "low": 0, "high": 1}]},
        {"inputs": ["8xf32=1"]},
        {"inputs": ["8xf32=1 2 3 4 5 6 7 8"]},
        {"inputs": ["8xf32=2"]},
        {"inputs": ["8xf32=random"]},
    )
    results = run(job_of(SQRT, *cases, program=reference("np.sqrt(x - 2)"))).results
    assert [each.outcome for each in results] == ["ran", "ran", "passed", "passed", "passed"]
    assert "no finite value for output 0" in results[0].message


def test_a_constant_answer_is_no_pass_unless_other_inputs_move_it(run, model):
    signature = "(float[2,4] x) => (float[2,4] y)"
    rows = "Constant <value = float[4] {1,2,3,4}> ()"
    sources = (
        model("threshold", signature, f"c = {constant(3)} d = Sub(x, c) y = Relu(d)"),
        model("zeros", signature, "y = Sub(x, x)"),
        model("deaf", signature, f"z = Sub(x, x) b = {rows} y = Add(z, b)"),
    )
    threshold, zeros, deaf = run(*sources).results
    assert (threshold.outcome, zeros.outcome, deaf.outcome) == ("passed", "ran", "ran")
    assert "zeros would pass for output y" in zeros.message
    assert "a constant for output y" in deaf.message


def test_what_is_left_when_large_values_cancel_is_never_a_wrong_answer(run, model):
    centred = "m = ReduceMean(x) d = Sub(x, m) y = ReduceSum(d)"
    shifted = f"c = {constant(300)} s = Add(x, c) y = LayerNormalization(s, w)"
    noise, normalised = run(
        model("noise", "(float[1000] x) => (float[1] y)", centred),
        model("normalised", "(float[4,256] x, float[256] w) => (float[4,256] y)", shifted),
    ).results
    assert (noise.outcome, normalised.outcome) == ("ran", "passed")
    assert "is mere rounding" in noise.message


def test_a_tolerance_that_zeros_would_meet_makes_our_inputs_larger(run, reference):
    case = reference("x + 1.5") | {"atol": 3}
    assert "floats from [-8, 8)" in only(run(job_of(adds(1.5), case))).warnings[0]


def test_a_loop_turns_in_a_default_case(run, reference):
    assert only(run(INPUTS / "loopstop.onnx")).outcome == "mismatch"
    cases = (reference("x * 2.0 ** n"), reference("x * (1 + n)"), reference("x * [1, 2][n]"))
    results = run(job_of(DOUBLES_N_TIMES, *cases)).results
    # The last one refuses a count above 1, and so gets the usual 0 or 1.
    assert [each.outcome for each in results] == ["passed", "mismatch", "passed"]


def test_a_loop_turns_and_nan_is_avoided_against_another_target(run):
    against = {"reference": {"target": "vmvx"}}
    loop = only(run(job_of(DOUBLES_N_TIMES, against, keep_outputs=True)))
    assert loop.outcome == "passed" and np.abs(loop.arrays[0]).max() > 2
    root = only(run(job_of(SQRT, against, keep_outputs=True)))
    assert root.outcome == "passed" and np.isfinite(root.arrays[0]).all()


def test_a_nan_that_our_inputs_make_inside_a_model_is_not_irees_fault(run):
    report = run(INPUTS / "logclip.onnx", job_of(INPUTS / "logmel.onnx", keep_outputs=True))
    assert [each.outcome for each in report.results] == ["passed", "passed"]
    assert np.isfinite(report.results[1].arrays[0]).all()


def test_a_nan_that_the_model_guards_against_leaves_our_inputs_as_they_are(run, model):
    body = f"z = {constant(0)} p = Greater(x, z) l = Log(x) y = Where(p, l, x)"
    result = only(run(model("guarded", "(float[16] x) => (float[16] y)", body)))
    assert (result.outcome, result.warnings) == ("passed", [])


def test_what_onnxruntime_cannot_load_is_held_to_onnxs_own_evaluator(run, model):
    old = model("old", "(float[4] x) => (float[4] y)", "y = Add(x, x)")
    (proto := onnx.load(old)).opset_import[0].version = 6
    onnx.save(proto, old)
    for result in run(INPUTS / "ln_bf16.onnx", INPUTS / "newest.onnx", old).results:
        assert result.outcome == "passed", result.message
        assert "ONNX's own reference evaluator" in result.warnings[0]


def test_a_value_at_the_edge_of_a_step_may_round_either_way(fleet, run, tmp_path):
    source = """func.func @main(%x: tensor<200000xf32>) -> tensor<200000xi32> {
      %c = arith.constant dense<255.0> : tensor<200000xf32>
      %0 = arith.mulf %x, %c : tensor<200000xf32>
      %1 = arith.fptosi %0 : tensor<200000xf32> to tensor<200000xi32>
      return %1 : tensor<200000xi32>
    }"""
    (tmp_path / "ref.py").write_text(
        "def wide(x): return (x.astype('f8') * 255.00005).astype('i4')\n"
        "def rounds(x): return (x * 255).round().astype('i4')\n"
    )
    cases = ({"reference": f"{tmp_path}/ref.py:{name}"} for name in ("wide", "rounds"))
    sound, wrong = run(job_of(source, *cases)).results
    assert (sound.outcome, wrong.outcome) == ("passed", "mismatch")
    assert "the reference itself moves" in sound.warnings[0]
    assert (repeat(fleet, sound).returncode, repeat(fleet, wrong).returncode) == (0, 1)


@pytest.mark.parametrize(("equal_nan", "outcome"), [(False, "mismatch"), (True, "passed")])
def test_torch_ops_says_whether_nan_equals_nan(fleet, run, tmp_path, equal_nan, outcome):
    (folder := tmp_path / "suite" / "root").mkdir(parents=True)
    (folder / "test.mlir").write_text(SQRT)
    np.save(folder / "expected.npy", np.full(8, np.nan, "f4"))
    described = {"flat_args": [{"Formula": {"shape": [8]}}], "expected_output": ["expected.npy"]}
    (folder / "run_module_io.json").write_text(json.dumps(described | {"equal_nan": equal_nan}))
    result = only(run(tmp_path / "suite"))
    assert (result.outcome, repeat(fleet, result).returncode) == (outcome, not equal_nan)
