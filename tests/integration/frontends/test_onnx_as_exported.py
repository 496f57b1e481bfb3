"""ONNX models as exporters really write them."""

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array
from support import job_of, only, repeat

pytestmark = pytest.mark.slow


WEIGHTS = np.random.default_rng(0).normal(size=(2, 64, 64)) / 8
SQUARE = "(float[64, 64] x) => (float[64, 64] y)"


def model_of(graph, opset=17, functions="", weights=None, **sizes):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "layers": 1]>'
    model = onnx.parser.parse_model(f"{header} main {graph} {functions}")
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if (size := sizes.get(dim.dim_param)) is not None:
                setattr(dim, "dim_value" if isinstance(size, int) else "dim_param", size)
    model.graph.initializer.extend(from_array(np.asarray(v), k) for k, v in (weights or {}).items())
    return model


SIZES = {
    "one name in two ranks": model_of("""
        (float[batch, 2, seq, 4] keys, float[batch, seq] mask) => (float[batch, 2, seq, 4] y) {
          axes = Constant<value = int64[2] {1, 3}>()  wide = Unsqueeze(mask, axes)
          y = Mul(keys, wide) }"""),
    "minus one": model_of(
        """(float[open, 1, open, open] x) => (float[open, 1, open, open] y) {
          y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }""",
        open=-1,
    ),
    "expressions": model_of(
        """(float[past] old, float[seq] new, float[total] mask) => (float[total] y) {
          all = Concat<axis = 0>(old, new, new)  y = Mul(all, mask) }""",
        total="past + 2*seq",
    ),
    "a name that looks like one": model_of(
        "(float[n] a, float[n] b) => (float[n] y) { y = Mul(a, b) }", n="batch-size"
    ),
}


@pytest.mark.parametrize("kind", SIZES)
def test_the_default_cases_fit_the_models_sizes(run, kind):
    results = run(job_of(SIZES[kind])).results
    assert [(each.outcome, each.message) for each in results] == [("passed", "")] * 2


def test_sizes_called_none_are_unrelated(run):
    model = model_of(
        "(float[n] a, float[n] b) => (float[n] y) { y = Concat<axis = 0>(a, b) }", n="None"
    )
    assert only(run(job_of(model, {"inputs": ["2xf32=1 2", "3xf32=3 4 5"]}))).outcome == "passed"


def test_where_no_case_can_be_made_the_sizes_are_said_to_be_ours(run):
    model = model_of("""(float[n] x) => (float[7] y) {
        shape = Constant<value = int64[1] {7}>()  y = Reshape(x, shape) }""")
    result = run(job_of(model)).results[0]
    assert (result.outcome, result.step) == ("error", "reference")
    assert "sizes were ours (2xf32)" in result.message


@pytest.mark.parametrize("opset", [15, 18])
def test_local_functions_are_inlined(run, opset):
    gate = f"""<domain: "layers", opset_import: ["": {opset}]>
        Gate (a) => (b) {{ s = Sigmoid(a)  b = Mul(a, s) }}"""
    graph = "(float[2, 3] x) => (float[2, 3] y) { h = layers.Gate(x)  y = layers.Gate(h) }"
    result = only(run(job_of(model_of(graph, opset, gate))))
    assert result.outcome == "passed" and "local functions inlined" in result.route


@pytest.mark.parametrize(
    ("graph", "said"),
    [
        (
            "(seq(float[3]) xs) => (float[n] y) { y = ConcatFromSequence<axis = 0>(xs) }",
            "input xs is a sequence",
        ),
        (
            "(float[3] x) => (seq(float[3]) ys) { ys = SequenceConstruct(x, x) }",
            "output ys is a sequence",
        ),
        (
            "(optional(float[3]) x) => (float[3] y) { y = OptionalGetElement(x) }",
            "input x is optional",
        ),
        (
            "(string[3] words) => (float[3] y) { y = Cast<to = 1>(words) }",
            "input words is a tensor of strings",
        ),
        (
            "(float[3] x) => (string[3] words) { words = Cast<to = 8>(x) }",
            "output words is a tensor of strings",
        ),
    ],
)
def test_what_is_no_numeric_tensor_is_named_and_nobody_is_blamed(run, graph, said):
    result = only(run(job_of(model_of(graph, 18))))
    assert (result.outcome, result.step) == ("error", "import")
    assert said in result.message and "only numeric tensors" in result.message


@pytest.mark.parametrize("lacking", ["type", "shape"])
def test_an_output_that_states_no_type_or_no_shape_passes(run, lacking):
    model = model_of("(float[3] x) => (float[3] y) { y = Tanh(x) }")
    output = model.graph.output[0]
    (output if lacking == "type" else output.type.tensor_type).ClearField(lacking)
    assert only(run(job_of(model))).outcome == "passed"


def half():
    nodes = "n = Cast<to = 10>(x) a = MatMul(n, v) b = Tanh(a) c = MatMul(b, w) y = Cast<to = 1>(c)"
    return model_of(
        f"{SQUARE} {{ {nodes} }}", weights=dict(zip("vw", WEIGHTS.astype("f2"), strict=True))
    )


def quantized():
    nodes = """xq = QuantizeLinear(x, step, middle)  xd = DequantizeLinear(xq, step, middle)
        wd = DequantizeLinear(w, wstep, zero)  a = MatMul(xd, wd)
        aq = QuantizeLinear(a, step, middle)  y = DequantizeLinear(aq, step, middle)"""
    weights = {"w": (WEIGHTS[0] / 0.01).round().astype("i1"), "wstep": np.float32(0.01)}
    weights |= {"step": np.float32(0.02), "middle": np.uint8(128), "zero": np.int8(0)}
    return model_of(f"{SQUARE} {{ {nodes} }}", weights=weights)


@pytest.mark.parametrize(
    ("make", "said", "error"),
    [(half, "tolerance of f16", 0.05), (quantized, "one step of 0.02", 0.02)],
)
def test_narrow_arithmetic_inside_passes_with_a_warning_and_a_fault_does_not(
    fleet, run, make, said, error
):
    passed = only(run(job_of(make(), keep_outputs=True)))
    assert passed.outcome == "passed" and said in passed.warnings[0]
    shifted = {"inputs": {"random": "64x64xf32"}, "expect": passed.arrays[0] + np.float32(error)}
    strict, wrong = run(job_of(make(), {"rtol": 1e-4}, shifted)).results
    assert (strict.outcome, wrong.outcome) == ("mismatch", "mismatch")
    assert [repeat(fleet, each).returncode for each in (passed, strict, wrong)] == [0, 1, 1]


def test_weights_that_are_only_stored_narrow_loosen_nothing(run):
    nodes = "wide = Cast<to = 1>(w)  y = MatMul(x, wide)"
    model = model_of(f"{SQUARE} {{ {nodes} }}", weights={"w": WEIGHTS[0].astype("f2")})
    x = np.float32(WEIGHTS[1])
    case = {"inputs": x, "expect": x @ np.float32(WEIGHTS[0].astype("f2")) * np.float32(1.002)}
    assert only(run(job_of(model, case))).outcome == "mismatch"


def test_a_live_model_is_called_by_its_inputs_names_with_its_weights(fleet, tmp_path):
    weights = np.random.default_rng(0).normal(size=(1024, 1100)).astype(np.float32)
    graph = "(float[n, 1024] x) => (float[n, 1100] y) { y = MatMul(x, w) }"
    module = fleet.compile(model_of(graph, weights={"w": weights}))
    np.testing.assert_allclose(module(x=np.eye(3, 1024)), weights[:3])
    assert [path.name for path in module.save(tmp_path / "m.vmfb")] == ["m.vmfb", "m.irpa"]
