"""Three small TensorFlow modules, for quickstart.toml and vulkan.toml."""

import tensorflow as tf


class DynamicShapes(tf.Module):
    """`None` is a size that is known only at run time. One artifact serves every size."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def reduce_sum_1d(self, values):
        return tf.reduce_sum(values)

    @tf.function(input_signature=[tf.TensorSpec([None, 3], tf.int32)])
    def reduce_sum_2d(self, rows):
        return tf.reduce_sum(rows, axis=0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def add_one(self, values):
        return values + 1


class WithVariable(tf.Module):
    def __init__(self):
        super().__init__()
        self.v = tf.Variable([4.0])

    @tf.function(input_signature=[tf.TensorSpec([4]), tf.TensorSpec([4])])
    def add(self, a, b):
        return tf.tanh(self.v * a + b)


class Arithmetic(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([4]), tf.TensorSpec([4])])
    def simple_mul(self, a, b):
        return a * b

    @tf.function(input_signature=[tf.TensorSpec([128, 3072]), tf.TensorSpec([3072, 256])])
    def simple_matmul(self, a, b):
        return tf.matmul(a, b)
