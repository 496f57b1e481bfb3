import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import job_of, only

from ireefleet import SpecError

SOURCE = """
import jax, jax.numpy as jnp

def attend(query, keys, unused):
    return {"weights": jax.nn.softmax(query @ keys.T), "peak": query.max()}

step = jax.jit(lambda state, x: state * 0.5 + x, donate_argnums=0)

def branches(x):
    return x if x.sum() > 0 else -x
"""


def randoms(*types):
    return [{"random": each} for each in types]


@pytest.fixture
def source(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    return f"{tmp_path}/model.py"


def test_a_function_in_a_file_keeps_its_names_and_its_unused_argument(run, source):
    inputs = dict(
        zip(("unused", "query", "keys"), randoms("i32", "2x8xf32", "5x8xf32"), strict=True)
    )
    result = only(run(job_of(f"{source}:attend", {"inputs": inputs}, keep_outputs=True)))
    assert (result.outcome, result.warnings) == ("passed", []), result.message
    assert [each.name for each in result.outputs] == ["output peak", "output weights"]


def test_a_donated_argument_survives_and_each_shape_gets_a_module(run, source):
    cases = [{"inputs": randoms(t, t), "benchmark": {"time": 0.05}} for t in ("3xf32", "2x2xf32")]
    results = run(job_of(f"{source}:step", *cases)).results
    assert [each.outcome for each in results] == ["passed"] * 2, results[0].message
    assert results[0].artifact != results[1].artifact and "JAX" in results[0].timing.reference


def test_what_cannot_be_traced_is_put_in_the_users_terms(run, source):
    unshaped = only(run(job_of(f"{source}:attend")))
    assert unshaped.step == "import" and "Give it `inputs`" in unshaped.message
    branching = only(run(job_of(f"{source}:branches", {"inputs": "2xf32=1"})))
    assert (
        branching.step == "import" and "model.py:10: TracerBoolConversionError" in branching.message
    )


def test_a_live_function_keeps_its_64_bits_and_a_wrong_expectation_fails(run):
    inputs = np.int64([1 << 40, 3])
    cases = {"inputs": inputs}, {"inputs": inputs, "expect": inputs}
    right, wrong = run(job_of(lambda x: x * 2, *cases, keep_outputs=True)).results
    assert (right.outcome, wrong.outcome) == ("passed", "mismatch")
    assert right.arrays[0].tolist() == [1 << 41, 6]


def test_an_export_for_several_platforms_is_a_source(fleet):
    shape = jax.ShapeDtypeStruct((3,), jnp.float32)
    exported = jax.export.export(jax.jit(lambda x, _: x + 1), platforms=["cpu", "cuda"])(
        shape, shape
    )
    assert fleet.compile(exported)(jnp.arange(3.0), [0, 0, 0]).tolist() == [1, 2, 3]
    with pytest.raises(SpecError, match="no shapes until it is called"):
        fleet.compile(jnp.tanh)
