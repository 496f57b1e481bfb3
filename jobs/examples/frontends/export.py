"""Write the model files that the job files here name: `python export.py [NAME...]`."""

import shutil
import sys
from pathlib import Path

import numpy as np


def three_inputs(folder, weight=3.0):
    """A TensorFlow 1 model whose inputs have one shape: only their names tell them apart."""
    from tensorflow.compat import v1 as tf

    shutil.rmtree(path := folder / "three_inputs", ignore_errors=True)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = {name: tf.placeholder(tf.float32, [2]) for name in ("price", "tax", "discount")}
        scale = tf.get_variable("scale", initializer=weight)
        total = inputs["price"] + scale * inputs["tax"] - 2 * inputs["discount"]
        session.run(tf.global_variables_initializer())
        tf.saved_model.simple_save(
            session, str(path), inputs, {"total": total, "change": 100 - total}
        )
    return path


def cnn(folder, quantized=False, shift=0.0):
    import keras
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((16, 16, 3), batch_size=1, name="image"),
            layers.Conv2D(8, 3, activation="relu"),
            layers.MaxPool2D(),
            layers.DepthwiseConv2D(3, activation="relu"),
            layers.Flatten(),
            layers.Dense(10),
        ]
    )
    model.layers[0].kernel.assign(model.layers[0].kernel + shift)
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    if quantized:
        images = np.random.default_rng(0).uniform(-1, 1, (32, 1, 16, 16, 3)).astype(np.float32)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([image] for image in images)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path = folder / ("cnn_int8.tflite" if quantized else "cnn.tflite")
    path.write_bytes(converter.convert())
    return path


def cnn_int8(folder):
    return cnn(folder, quantized=True)


def residual(folder, shift=0.0):
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(
                nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True)
            )
            self.second = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

        def forward(self, image):
            out = self.second(self.first(image))
            out += image
            return out.relu_()

    torch.manual_seed(0)
    block = Block().eval()
    block.first[0].weight.data[0, 0, 1, 1] += shift
    path = folder / "residual.pt2"
    torch.export.save(torch.export.export(block, (torch.randn(1, 4, 8, 8),)), path)
    return path


def minilm(folder):
    """Xenova/all-MiniLM-L6-v2 from Hugging Face, exactly as published (Apache-2.0, 90 MB)."""
    from huggingface_hub import hf_hub_download

    published = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(shutil.copyfile(published, folder / "minilm.onnx"))


EXPORTS = {each.__name__: each for each in (three_inputs, cnn, cnn_int8, residual, minilm)}

if __name__ == "__main__":
    (built := Path(__file__).with_name("built")).mkdir(exist_ok=True)
    for name in sys.argv[1:] or EXPORTS:
        print(EXPORTS[name](built))
