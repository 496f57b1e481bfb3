import keras
import tensorflow as tf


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
