import collections

import keras
import pytest
import tensorflow as tf
from support import EXAMPLES, job_of, only


class Nested(tf.Module):
    def __init__(self):
        self.calls = tf.Variable(0.0)

    @tf.function(
        input_signature=[{"z": tf.TensorSpec([2]), "a": tf.TensorSpec([2])}, (tf.TensorSpec([]),)]
    )
    def __call__(self, pair, extra):
        return {"y": pair["z"] - pair["a"], "b": (extra[0] + self.calls.assign_add(1.0),)}

    @tf.function(input_signature=[tf.TensorSpec([2], name="x")])
    def negate(self, x):
        return {"negated": -x}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = Nested(), tmp_path_factory.mktemp("models") / "nested"
    tf.saved_model.save(module, str(path), signatures={"serving_default": module.negate})
    return path


def test_the_v1_model_and_the_counter_of_the_examples_pass(example):
    report = example("tensorflow", "three_inputs")
    assert [result.outcome for result in report.results] == ["passed"] * 3
    assert report.results[0].route == "tensorflow: signatures (V1)"


def test_an_altered_tensorflow_weight_is_a_mismatch(altered, export, tmp_path):
    inputs = ["2xf32=1 2", "2xf32=3 4", "2xf32=5 6"]
    result = altered(
        export.three_inputs(tmp_path), lambda: export.three_inputs(tmp_path, 3.01), inputs
    )
    assert result.outcome == "mismatch"


def test_a_live_module_takes_and_gives_nested_values_by_name_and_keeps_state(run):
    inputs = {"extra.0": "f32=10", "pair.z": "2xf32=5 7", "pair.a": "2xf32=1 2"}
    call = {"function": "__call__", "inputs": inputs}
    calls = [call | {"expect": {"y": "2xf32=4 5", "b.0": "f32=11"}}, call, call]
    result = only(run(job_of(Nested(), {"calls": calls}, keep_outputs=True)))
    assert result.outcome == "passed", result.message
    assert (result.outputs[-2].name, result.outputs[-2].values) == (
        "call 3 (__call__), output b.0",
        "13",
    )


@pytest.mark.parametrize(
    ("options", "functions"),
    [
        ({}, ["__call__", "negate"]),
        ({"import_type": "OBJECT_GRAPH", "exported_names": "negate"}, ["negate"]),
        ({"import_type": "Signature_Def", "tags": "serve"}, ["serving_default"]),
        ({"exported_names": ["serving_default"]}, ["serving_default"]),
    ],
)
def test_what_is_imported_is_detected_or_stated(run, saved, options, functions):
    results = run(job_of(saved, program=options)).results
    assert [(r.case, r.outcome) for r in results] == [(name, "passed") for name in functions]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"exported_names": "negat", "import_type": "v2"},
            "functions (v2): __call__, negate; signatures (v1): serving_default",
        ),
        ({"tags": "train"}, "has graphs with these tags: serve"),
    ],
)
def test_an_empty_import_is_an_error_that_lists_what_is_there(run, saved, options, message):
    result = only(run(job_of(saved, program=options)))
    assert (result.outcome, result.step) == ("error", "import")
    assert message in result.message


def test_a_keras_file_and_a_live_model_pass_at_two_batch_sizes(run, tmp_path):
    model = keras.Sequential(
        [keras.Input((6,)), keras.layers.Dense(3, activation="tanh")], name="live"
    )
    model.save(tmp_path / "file.keras")
    results = run(tmp_path / "file.keras", job_of(model)).results
    expected = [(name, f"serve[{size}]", "passed") for name in ("file", "live") for size in (2, 5)]
    assert [(r.program, r.case, r.outcome) for r in results] == expected


class Ranking(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([None])])
    def best(self, scores):
        return tf.math.top_k(scores, 2).values


def test_where_the_stock_route_fails_another_is_taken_and_recorded(fleet, run):
    calls = [{"inputs": ["3xf32=1 3 2"], "expect": ["2xf32=3 2"]}, {"inputs": ["4xf32=4 1 3 9"]}]
    fits, too_short = run(job_of(Ranking(), {"calls": calls}, {"inputs": ["1xf32=1"]})).results
    assert fits.outcome == "passed", fits.message
    assert "route was taken" in fits.warnings[0]
    assert "pinned to 3xf32, 4xf32" in fits.route == fleet.artifact(fits.artifact).route
    assert (too_short.outcome, too_short.step) == ("error", "reference")
    assert "IREE is not at fault" in too_short.message


def test_a_failed_import_keeps_the_frameworks_dialect(fleet, run):
    class Stubborn(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([3])])
        def spell(self, x):
            return tf.strings.length(tf.strings.as_string(x))

    result = only(run(job_of(Stubborn())))
    assert (result.outcome, result.step) == ("error", "import")
    assert "The xla route failed too" in result.message
    assert b"tf.AsString" in fleet.read(result.files["framework/Stubborn.tf.mlir"])


@pytest.mark.long
def test_mobilenet_and_an_lstm_pass_with_their_dynamic_batch(run):
    results = run(EXAMPLES / "frontends/keras.toml").results
    assert [result.outcome for result in results] == ["passed"] * 4
    assert not any("says little" in warning for result in results for warning in result.warnings)


@pytest.mark.parametrize("seed", [None, 3])
def test_an_answer_from_random_numbers_is_no_verdict(run, seed):
    class Noisy(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([8])])
        def jitter(self, x):
            return x + tf.random.uniform([8], seed=seed)

    result = only(run(job_of(Noisy())))
    assert result.outcome == "ran"
    assert "depends on random numbers (RandomUniform)" in result.message


def test_a_function_with_several_traces_is_not_left_out_in_silence(run):
    module = Nested()
    module.double = tf.function(lambda x: x * 2)
    module.double(tf.ones(2)), module.double(tf.ones(3))
    assert "double (2 traces)" in run(job_of(module)).results[0].warnings[0]
    asked = only(run(job_of(module, program={"exported_names": "double"})))
    assert asked.outcome == "error"
    assert "double (2 traces)" in asked.message


def test_a_list_of_keras_inputs_goes_by_their_names(run):
    z, a = (keras.Input((2,), name=name) for name in "za")
    case = {"inputs": {"a": "1x2xf32=1", "z": "1x2xf32=5"}, "expect": ["1x2xf32=4"]}
    result = only(run(job_of(keras.Model([z, a], z - a), case)))
    assert (result.outcome, result.message) == ("passed", "")


def test_a_function_with_state_may_return_a_namedtuple(run):
    both = collections.namedtuple("Both", "scaled negated")

    class Growing(tf.Module):
        def __init__(self):
            self.scale = tf.Variable(1.0)

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def step(self, x):
            return both(x * self.scale.assign_add(1.0), -x)

    call = {"inputs": ["2xf32=1 2"]}
    last = call | {"expect": {"negated": "2xf32=-1 -2", "scaled": "2xf32=3 6"}}
    result = only(run(job_of(Growing(), {"calls": [call, last]})))
    assert (result.outcome, result.message, result.warnings) == ("passed", "", [])


def test_a_function_of_strings_is_an_error_that_spares_the_others(run):
    module = Ranking()
    module.length = tf.function(
        lambda text: tf.strings.length(text), input_signature=[tf.TensorSpec([2], tf.string)]
    )
    *others, length = run(job_of(module)).results
    assert [result.outcome for result in (*others, length)] == ["passed", "passed", "error"]
    assert "IREE has no strings" in length.message


def test_a_keras_model_in_hdf5_passes_and_bare_weights_are_named(run, tmp_path):
    model = keras.Sequential([keras.Input((4,), batch_size=2), keras.layers.Dense(3, "tanh")])
    model.save(tmp_path / "dense.h5")
    model.save_weights(tmp_path / "dense.weights.h5")
    *whole, weights = run(tmp_path / "dense.h5", tmp_path / "dense.weights.h5").results
    assert ({each.outcome for each in whole}, weights.outcome) == ({"passed"}, "error")
    assert "only weights" in weights.message
