import keras
import numpy as np
import pytest
import tensorflow as tf
from support import CASES, NEEDS_TFLITE, job_of, only

pytestmark = NEEDS_TFLITE


def quantized(path, shape, *layers, calibrated=True, ends=tf.float32):
    """Calibrated on [0, 1), which half of the default random inputs lie outside."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batch_shape=shape), *layers])
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if calibrated:
        samples = np.random.default_rng(0).random((32, 1, *shape[1:]), np.float32)
        converter.representative_dataset = lambda: ([sample] for sample in samples)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = ends
    path.write_bytes(converter.convert())
    return path


def test_the_cnn_of_the_examples_passes_in_float_and_int8(example):
    results = example("tflite", "cnn", "cnn_int8").results
    assert [(r.outcome, r.message, r.warnings) for r in results] == [("passed", "", [])] * 2


def test_an_altered_tflite_weight_is_a_mismatch(altered, export, tmp_path):
    inputs = [{"random": "1x16x16x3xf32"}]
    result = altered(export.cnn(tmp_path), lambda: export.cnn(tmp_path, shift=0.01), inputs)
    assert result.outcome == "mismatch"


def test_several_inputs_and_a_dynamic_batch_pass(run, tmp_path):
    inputs = {name: keras.Input((8, 8, 2), name=name) for name in ("zeta", "alpha", "mid")}
    mixed = keras.layers.Conv2D(3, 3)(inputs["zeta"] - 2 * inputs["alpha"] + 5 * inputs["mid"])
    outputs = {"scores": keras.layers.Dense(4)(keras.layers.Flatten()(mixed)), "map": mixed}
    converter = tf.lite.TFLiteConverter.from_keras_model(keras.Model([*inputs.values()], outputs))
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    assert [(r.outcome, r.message) for r in run(tmp_path / "m.tflite").results] == [
        ("passed", "")
    ] * 2


def test_float_inputs_outside_the_calibrated_range_saturate(run, tmp_path):
    path = quantized(tmp_path / "m.tflite", (1, 4), keras.layers.Dense(4))
    results = run(job_of(path, {}, {"inputs": ["1x4xf32=-1e30 1e30 1.5 0.25"]})).results
    assert [(r.outcome, r.message, r.warnings) for r in results] == [("passed", "", [])] * 2


def test_a_models_own_narrowing_cast_still_wraps(run, tmp_path):
    narrow = tf.function(lambda x: tf.cast(tf.cast(x * 300, tf.int32) + 3, tf.int8))
    traced = narrow.get_concrete_function(tf.TensorSpec([2]))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], narrow)
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    assert only(run(job_of(path, {"inputs": ["2xf32=1 -1"]}))).outcome == "passed"


def test_dynamic_range_quantization_is_held_to_the_same_weights_as_floats(run, tmp_path):
    path = quantized(tmp_path / "m.tflite", (1, 64), keras.layers.Dense(32), calibrated=False)
    assert only(run(path)).outcome == "passed"


def test_one_step_of_rounding_passes_unless_a_tolerance_is_stated(run):
    sound, strict = run(job_of(CASES / "inputs/upsample8.tflite", {}, {"atol": 0})).results
    assert (sound.outcome, strict.outcome) == ("passed", "mismatch")
    assert "step" in sound.warnings[0]


@pytest.mark.parametrize("ends", [tf.int8, tf.uint8], ids=["int8", "uint8"])
def test_a_quantized_softmax_with_a_dynamic_batch_passes_pinned(run, tmp_path, ends):
    layers = keras.layers.Conv2D(3, 3), keras.layers.Flatten(), keras.layers.Dense(4, "softmax")
    results = run(quantized(tmp_path / "m.tflite", (None, 6, 6, 2), *layers, ends=ends)).results
    assert [(r.outcome, r.message) for r in results] == [("passed", "")] * 2
    assert "sizes pinned to 5x6x6x2" in results[1].route


def converted(tmp_path, module, *functions):
    signatures = {name: getattr(module, name) for name in functions}
    tf.saved_model.save(module, str(tmp_path / "saved"), signatures=signatures)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved"))
    (tmp_path / "model.tflite").write_bytes(converter.convert())
    return tmp_path / "model.tflite"


THREE = [tf.TensorSpec([3], tf.float32, name) for name in "yx"]


def test_each_signature_is_a_function(run, tmp_path):
    module = tf.Module()
    module.encode = tf.function(lambda y, x: {"b": x * 2 - y, "a": x}, input_signature=THREE)
    module.decode = tf.function(lambda y: {"c": (y - 1) * 0.5}, input_signature=THREE[:1])
    results = run(converted(tmp_path, module, "encode", "decode")).results
    assert {each.case: each.outcome for each in results} == {"encode": "passed", "decode": "passed"}


def test_a_variable_keeps_its_value_across_calls(run, tmp_path):
    module = tf.Module()
    module.total = tf.Variable([1.0, 2.0, 3.0])
    module.add = tf.function(
        lambda y: {"sum": module.total.assign_add(y)}, input_signature=THREE[:1]
    )
    calls = [
        {"inputs": "3xf32=1"},
        {"inputs": "3xf32=1"},
        {"inputs": "3xf32=1", "expect": "3xf32=4 5 6"},
    ]
    result = only(run(job_of(converted(tmp_path, module, "add"), {"calls": calls})))
    assert (result.outcome, result.warnings) == ("passed", []), result.message


def test_an_operation_that_the_converter_lacks_is_named(run, tmp_path):
    module = tf.Module()
    module.sums = tf.function(lambda y: {"sums": tf.cumsum(y)}, input_signature=THREE[:1])
    result = only(run(converted(tmp_path, module, "sums")))
    assert (result.outcome, result.step) == ("error", "import") and "tfl.cumsum" in result.message
