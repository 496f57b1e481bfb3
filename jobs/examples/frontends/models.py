"""Keras and TensorFlow models, which the job files here name as `models.py:NAME`."""

import keras
import numpy as np
import tensorflow as tf


def mobilenet():
    """MobileNetV2 with random weights, and Keras's default dynamic batch."""
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((96, 96, 3), weights=None, classes=10)
    # Until batch norm has seen data, the output is one constant and a check proves nothing.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.default_rng(0).uniform(-1, 1, (16, 96, 96, 3)), training=True)
    return model


def lstm():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((12, 8), name="steps"), keras.layers.LSTM(16), keras.layers.Dense(4)]
    )


class Counter(tf.Module):
    def __init__(self):
        super().__init__()
        self.total = tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def add(self, amount):
        return self.total.assign_add(amount)

    @tf.function(input_signature=[])
    def read(self):
        return self.total.read_value()
