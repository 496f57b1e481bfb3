"""`repro.sh` fails if and only if its result did."""

import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CASES, adds, identity, job_of, only, repeat

from ireefleet import Limits, RequestError, Target
from ireefleet_jobs.tensors.types import DTYPES

pytestmark = pytest.mark.slow


TYPES = [
    "f32",
    "f32",
    "f64",
    "f16",
    "bf16",
    "f8E4M3FN",
    "complex<f32>",
    "i1",
    "i8",
    "ui8",
    "i64",
    "ui32",
]
SHAPES = [(), (1,), (3,), (2, 3), (0,)]
SCALARS = ["i32", "f32", "i64"]


@st.composite
def outputs(draw):
    """One output's type in MLIR, its value, and what is expected of it."""
    if is_scalar := draw(st.integers(0, 7)) == 7:
        dtype, shape = DTYPES[type := draw(st.sampled_from(SCALARS))], ()
    else:
        dtype, shape = DTYPES[draw(st.sampled_from(TYPES))], draw(st.sampled_from(SHAPES))
        type = f"tensor<{''.join(f'{size}x' for size in shape)}{dtype}>"
    scale = 1 if dtype.is_exact or dtype.size < 4 else draw(st.sampled_from([1e-7, 1, 1e6]))
    got = (scale * np.arange(1, 1 + np.prod(shape, dtype=int))).reshape(shape)
    got = got * (1 + 1j) if dtype.kind == "complex" else got
    want = np.array(got, complex if dtype.kind == "complex" else float)
    change = draw(
        st.sampled_from(["none"] * 5 + ["slight", "some", "large", "nan", "shape", "type"])
    )
    if change == "shape":
        want = want.reshape(1, *shape)
    elif change == "nan" and not dtype.is_exact and want.size:
        want.flat[-1] = np.nan
        got = np.array(want) if draw(st.booleans()) else got
    elif want.size:
        want.flat[-1] *= {"slight": 1 + 3e-6, "some": 1.003, "large": 0}.get(change, 1)
    expected_type = DTYPES["i16"] if change == "type" else dtype
    return type, np.asarray(got).astype(dtype.numpy), want.astype(expected_type.numpy), is_scalar


TOLERANCES = [{}, {}, {"rtol": 0, "atol": 0}, {"rtol": 0.01}, {"atol": 1e-3}, {"run_flags": []}]


@given(st.lists(outputs(), min_size=1, max_size=3), st.sampled_from(TOLERANCES), st.booleans())
@settings(max_examples=int(os.environ.get("REPRODUCER_EXAMPLES", "20")))
def test_the_script_agrees_with_the_verdict(fleet, run, drawn, tolerance, has_two_calls):
    types, inputs, expect, _ = zip(*drawn, strict=True)
    call = {"inputs": list(inputs), "expect": list(expect)}
    case = {"calls": [call, call]} if has_two_calls else call
    result = only(run(job_of(identity(types), case | tolerance)))
    repeated = repeat(fleet, result)
    assert (repeated.returncode != 0) == (result.outcome != "passed"), (result.message, repeated)
    if result.outcome == "mismatch":
        assert "[FAILED]" in repeated.stdout, repeated


def test_a_wrong_tiny_output_beside_a_large_one_fails(fleet, run):
    large, tiny = np.float32([1e6, 2e6]), np.float32([1e-7, 2e-7])
    case = {"inputs": [large, tiny], "expect": [large, 2 * tiny]}
    repeated = repeat(fleet, only(run(job_of(identity(["tensor<2xf32>"] * 2), case))))
    assert (repeated.returncode, "[FAILED] main output 1:" in repeated.stdout) == (1, True)
    assert "iree-run-module" in repeated.stderr


DEMOTED_TO_DIFFER = """func.func @main(%x: tensor<2xi32>) -> tensor<2xi32> {
  %wide = arith.sitofp %x : tensor<2xi32> to tensor<2xf64>
  %held = util.optimization_barrier %wide : tensor<2xf64>
  %0 = arith.fptosi %held : tensor<2xf64> to tensor<2xi32>
  return %0 : tensor<2xi32>
}"""


@pytest.mark.parametrize(("values", "outcome"), [("16777217 1", "disagreed"), ("2 1", "ran")])
def test_the_script_of_a_disagreement_fails(fleet, run, values, outcome):
    targets = [{"name": "wide"}, {"name": "narrow", "flags": "--iree-input-demote-f64-to-f32"}]
    for result in run(
        job_of(DEMOTED_TO_DIFFER, {"inputs": f"2xi32={values}"}, target=targets)
    ).results:
        assert (result.outcome, repeat(fleet, result).returncode) == (outcome, outcome != "ran")


def test_the_script_of_a_limit_fails(fleet, run):
    spin = job_of(CASES / "spin.mlir", {"inputs": "i32=0"}, limits={"run_timeout": 1})
    greedy = job_of(adds(1.0, "60000000xf32"), {"inputs": "60000000xf32=1"})
    run(greedy.replace(target=[Target(run=False)]))
    for spec, outcome in (
        (spin, "timeout"),
        (greedy.replace(limits=Limits(memory="400MiB")), "out_of_memory"),
    ):
        result = only(run(spec))
        assert (result.outcome, result.step, repeat(fleet, result).returncode != 0) == (
            outcome,
            "verify",
            True,
        )


def test_a_result_that_is_no_verdict_has_no_script(fleet, run, tmp_path):
    result = only(run(job_of(adds(1.0), target={"device": "metal", "arch": "apple"})))
    with pytest.raises(RequestError, match="unplaceable"):
        fleet.reproduce(result.id, tmp_path / "repro")
