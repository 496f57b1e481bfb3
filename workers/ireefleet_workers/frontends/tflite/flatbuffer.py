"""What LiteRT's interpreter does not tell or do, read from the model's file or written to it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from ireefleet_jobs.tensors.types import TensorType

_FLOAT = schema.TensorType.FLOAT32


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


def has_dynamic_range(path: Path) -> bool:
    """Whether an operation applies quantized weights to floats."""
    return any(
        any(map(_is_quantized, takes)) and any(tensor.type == _FLOAT for tensor in takes)
        for _, takes, _ in _operations(path)
    )


def _operations(path: Path) -> Iterator[tuple[int, list[Any], list[Any]]]:
    """Each one's code, with the tensors that it takes and gives."""
    model = flatbuffer_utils.read_model(path)
    for graph in model.subgraphs:
        for op in graph.operators or ():
            code = model.operatorCodes[op.opcodeIndex]
            takes, gives = (
                [graph.tensors[index] for index in (() if side is None else side) if index >= 0]
                for side in (op.inputs, op.outputs)
            )
            yield flatbuffer_utils.get_builtin_code_from_operator_code(code), takes, gives


def _is_quantized(tensor: Any) -> bool:
    scales = tensor.quantization.scale if tensor.quantization else None
    return scales is not None and len(scales) > 0
