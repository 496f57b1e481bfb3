"""What LiteRT's interpreter does not tell or do, read from the model's file or written to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from ireefleet_jobs.tensors.types import TensorType

_FLOAT = schema.TensorType.FLOAT32
_OPS = schema.BuiltinOperator
_KEEPING_VALUES = (_OPS.RESHAPE, _OPS.TRANSPOSE, _OPS.SQUEEZE, _OPS.EXPAND_DIMS)


@dataclass(frozen=True)
class Quantizer:
    """A QUANTIZE operation on floats."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Entry:
    """A subgraph that can be called, with its tensors in the order that TOSA keeps."""

    function: str
    """As the converter names it."""
    signature: str | None
    subgraph: int
    inputs: list[int]
    outputs: list[int]


def entries_in(path: Path) -> list[Entry]:
    model = flatbuffer_utils.read_model(path)
    keyed = {each.signatureKey.decode(): each.subgraphIndex for each in model.signatureDefs or ()}
    entries = []
    for key, index in keyed.items() or [(None, 0)]:
        graph = model.subgraphs[index]
        name = (graph.name or key.encode()).decode() if key and len(keyed) > 1 else "main"
        inputs, outputs = (
            [] if side is None else list(side) for side in (graph.inputs, graph.outputs)
        )
        entries.append(Entry(name, key, index, inputs, outputs))
    return entries


def has_variables(path: Path) -> bool:
    return any(code == schema.BuiltinOperator.VAR_HANDLE for code, _, _ in _operations(path))


def write_pinned(source: Path, pins: Mapping[int, Sequence[TensorType]], destination: Path) -> None:
    """`pins` are by subgraph. Only the inputs need their sizes: the converter infers the rest."""
    model = flatbuffer_utils.read_model(source)
    for subgraph, types in pins.items():
        graph = model.subgraphs[subgraph]
        for index, type in zip(graph.inputs, types, strict=True):
            graph.tensors[index].shape = list(type.static_shape)
            graph.tensors[index].shapeSignature = None
    flatbuffer_utils.write_model(model, destination)


def quantizers_in(path: Path) -> list[Quantizer]:
    return [
        Quantizer(float(gives[0].quantization.scale[0]), int(gives[0].quantization.zeroPoint[0]))
        for code, takes, gives in _operations(path)
        if code == schema.BuiltinOperator.QUANTIZE
        and takes[0].type == _FLOAT
        and _is_quantized(gives[0])
    ]


def quantization_steps(path: Path) -> dict[tuple[int, int], float]:
    """The size of one step of each output that is computed in integers, by subgraph and tensor."""
    model, steps = flatbuffer_utils.read_model(path), {}
    for number, graph in enumerate(model.subgraphs):
        makers = {tensor: op for op in graph.operators or () for tensor in op.outputs}
        for output in () if graph.outputs is None else graph.outputs:
            tensor = output
            while tensor in makers and _code(model, makers[tensor]) in _KEEPING_VALUES:
                tensor = makers[tensor].inputs[0]
            step = 1.0
            if tensor in makers and _code(model, makers[tensor]) == _OPS.DEQUANTIZE:
                tensor = makers[tensor].inputs[0]
                if _is_quantized(graph.tensors[tensor]):
                    step = float(graph.tensors[tensor].quantization.scale.max())
            if tensor in makers and _is_quantized(graph.tensors[tensor]):
                steps[number, int(output)] = step
    return steps


def write_with_float_weights(source: Path, destination: Path) -> bool:
    """Write the model with floats for the int8 weights that it applies to floats, if it has any."""
    model, has_any = flatbuffer_utils.read_model(source), False
    for graph in model.subgraphs:
        for op in graph.operators or ():
            takes = _tensors(graph, op.inputs)
            if not any(each.type == _FLOAT for each in takes):
                continue
            for tensor in takes:
                data = model.buffers[tensor.buffer].data
                is_weight = data is not None and len(data) and tensor.sparsity is None
                if is_weight and tensor.type == schema.TensorType.INT8 and _is_quantized(tensor):
                    model.buffers.append(_dequantized(tensor, data))
                    tensor.buffer = len(model.buffers) - 1
                    tensor.type = _FLOAT
                    tensor.quantization = None
                    has_any = True
    if has_any:
        flatbuffer_utils.write_model(model, destination)
    return has_any


def _dequantized(tensor: Any, data: Any) -> Any:
    quantization = tensor.quantization
    shape = [1] * len(tensor.shape)
    shape[quantization.quantizedDimension] = -1
    integers = np.frombuffer(data, np.int8).reshape(tensor.shape)
    floats = (integers - quantization.zeroPoint.reshape(shape)) * quantization.scale.reshape(shape)
    buffer = schema.BufferT()
    buffer.data = floats.astype(np.float32).reshape(-1).view(np.uint8)
    return buffer


def _operations(path: Path) -> Iterator[tuple[int, list[Any], list[Any]]]:
    """Each one's code, with the tensors that it takes and gives."""
    model = flatbuffer_utils.read_model(path)
    for graph in model.subgraphs:
        for op in graph.operators or ():
            yield _code(model, op), _tensors(graph, op.inputs), _tensors(graph, op.outputs)


def _code(model: Any, op: Any) -> int:
    code: int = flatbuffer_utils.get_builtin_code_from_operator_code(
        model.operatorCodes[op.opcodeIndex]
    )
    return code


def _tensors(graph: Any, indices: Any) -> list[Any]:
    return [graph.tensors[index] for index in (() if indices is None else indices) if index >= 0]


def _is_quantized(tensor: Any) -> bool:
    scales = tensor.quantization.scale if tensor.quantization else None
    return scales is not None and len(scales) > 0
