"""Bury one of ONNX's own operator cases in a seeded graph of sound nodes."""

import copy
import random
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SOUND_NODES, SIDE = 100, 8
UNARY = ("Tanh", "Sigmoid", "Relu", "Neg", "Abs", "Transpose", "Softmax")
BINARY = ("Add", "Sub", "Mul", "Max", "Min", "MatMul")


@dataclass
class Buried:
    model: onnx.ModelProto
    names: set[str]
    """Of the case's own nodes."""
    inputs: list[np.ndarray]


def operator_cases():
    """By name. They are what IREE's suite was imported from."""
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in collect_testcases(None)}


class SoundGraph:
    def __init__(self, seed):
        self.random, self.nodes, self.values = random.Random(seed), [], ["sound_x", "sound_w"]

    def add(self, op, *inputs, **attributes):
        name = f"sound_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def grow(self, count):
        """Each node uses the last, so none is dead. A Tanh after each pair bounds the values."""
        end = len(self.nodes) + count
        while len(self.nodes) < end:
            if self.random.random() < 0.5:
                value = self.add(self.random.choice(UNARY), self.values[-1])
            else:
                pair = (self.values[-1], self.random.choice(self.values[:-1]))
                value = self.add("Tanh", self.add(self.random.choice(BINARY), *pair))
            self.values.append(value)


def is_f32(info):
    return info.type.tensor_type.elem_type == TensorProto.FLOAT


def bury(case, seed):
    """Its f32 inputs come out of the graph with their values kept, and its f32 outputs go on."""
    model = copy.deepcopy(case.model)
    own, sound = model.graph, SoundGraph(f"{seed} {case.name}")
    before = sound.random.randint(10, SOUND_NODES - 10)
    sound.grow(before)
    zero = sound.add("Mul", sound.add("ReduceSum", sound.values[-1], keepdims=0), "sound_zero")
    fed = {each.name: sound.add("Add", each.name, zero) for each in own.input if is_f32(each)}
    for number, node in enumerate(own.node):
        node.name = f"buried_{number}"
        node.input[:] = [fed.get(name, name) for name in node.input]
    sound.nodes += own.node
    for output in filter(is_f32, own.output):
        total = sound.add("Tanh", sound.add("ReduceSum", output.name, keepdims=0))
        sound.values.append(sound.add("Add", sound.values[-1], total))
    sound.grow(SOUND_NODES - before)

    def matrix(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [SIDE, SIDE])

    x, w = np.random.default_rng(seed).normal(size=(2, SIDE, SIDE)).astype(np.float32)
    weights = {"sound_w": w, "sound_zero": np.float32(0)}
    graph = helper.make_graph(
        sound.nodes,
        "main",
        [*own.input, matrix("sound_x")],
        [*own.output, matrix(sound.values[-1])],
        [*own.initializer, *(numpy_helper.from_array(v, name) for name, v in weights.items())],
    )
    names = {node.name for node in own.node}
    model.graph.CopyFrom(graph)
    if not any(each.domain == "" for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 21))
    given = case.data_sets[0][0]
    arrays = [numpy_helper.to_array(v) if isinstance(v, TensorProto) else v for v in given]
    return Buried(model, names, [*map(np.asarray, arrays), x])
