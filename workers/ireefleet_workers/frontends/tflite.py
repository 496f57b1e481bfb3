"""TFLite, through Arm's converter to TOSA, with LiteRT as the reference.

The converter's QUANTIZE is `cast<i8>(cast<i32>(x * (1 / scale)) + zero_point)`, whose last cast
wraps around where LiteRT saturates, so it is mended. A model's own casts can give the same
operations and must go on wrapping, so only those with the constants of a real QUANTIZE are touched.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils
from iree.compiler import ir

from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.frontends import (
    SEVERAL_SHAPES,
    Conversion,
    Converted,
    Frontend,
    Reference,
    Source,
    mlir,
    thread_count,
)
from ireefleet_workers.runner.wire import RefusedError

_FLOAT = schema.TensorType.FLOAT32
_OPS = schema.BuiltinOperator
_KEEPING_VALUES = (_OPS.RESHAPE, _OPS.TRANSPOSE, _OPS.SQUEEZE, _OPS.EXPAND_DIMS)
_NARROW = {"i8": (-128, 127), "ui8": (0, 255), "i16": (-32768, 32767)}
_UNCONVERTED = re.compile(r'= "?(tfl\.(?!pseudo_|no_value)\w+)')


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
    """Yield each operation's code, with the tensors that it takes and gives."""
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


def saturate(module: Any, quantizers: Sequence[Quantizer]) -> bool:
    """Whether there was anything to mend."""
    casts = []

    def collect(op: Any) -> Any:
        if op.name == "tosa.cast" and _element(op.result) in _NARROW:
            casts.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    mended = [_mend(cast, quantizers) for cast in casts]
    return any(mended)


def _mend(narrowing: Any, quantizers: Sequence[Quantizer]) -> bool:
    rounded, zero_point = _split(narrowing.operands[0], "tosa.add", 0)
    rounding = _maker(rounded, "tosa.cast")
    if rounding is None or _element(scaled := rounding.operands[0]) != "f32":
        return False
    factor = _split(scaled, "tosa.mul", 1)[1]
    if not any(
        each.zero_point == zero_point and math.isclose(each.scale * factor, 1, rel_tol=1e-6)
        for each in quantizers
    ):
        return False
    # While it is still a float, so that a huge value cannot overflow the addition either.
    least, most = _NARROW[_element(narrowing.result)]
    with ir.InsertionPoint(rounding), rounding.location:
        bounds: dict[str, Any] = {
            "min_val": ir.FloatAttr.get_f32(least - zero_point),
            "max_val": ir.FloatAttr.get_f32(most - zero_point),
        }
        clamp = ir.Operation.create("tosa.clamp", [scaled.type], [scaled], bounds)
    rounding.operands[0] = clamp.result
    return True


def _split(value: Any, name: str, neutral: float) -> tuple[Any, float]:
    """`x` and `c` of a value that is `name(x, c)`. The converter folds a neutral `c` away."""
    op = _maker(value, name)
    constant = None if op is None else _maker(op.operands[1], "tosa.const")
    if constant is None or not getattr(constant.attributes["values"], "is_splat", False):
        return value, neutral
    return op.operands[0], constant.attributes["values"].get_splat_value().value


def _maker(value: Any, name: str) -> Any:
    is_made = isinstance(value, ir.OpResult) and value.owner.operation.name == name
    return value.owner.operation if is_made else None


def _element(value: Any) -> str:
    return str(value.type.element_type)


class TfLite(Frontend):
    def signatures(self, source: Source) -> list[Function]:
        return TfLiteReference(source.path).functions()

    def convert(self, conversion: Conversion) -> Converted:
        import tosa_converter_for_tflite as converter

        path, steps = conversion.source.path, ["converted to TOSA"]
        if conversion.pins:
            subgraphs = {each.function: each.subgraph for each in entries_in(path)}
            pins = {subgraphs[pin.function]: pin.inputs for pin in conversion.pins}
            if len(pins) < len(conversion.pins):
                raise RefusedError(SEVERAL_SHAPES)
            write_pinned(path, pins, path := conversion.out / "pinned.tflite")
            types = (str(type) for pin in conversion.pins for type in pin.inputs)
            steps.append(f"sizes pinned to {', '.join(types)}")
        # The converter's TOSA is not quite IREE's. IREE's parser refuses its text for several
        # operations, and its bytecode for variables.
        formats, tosa = converter.TosaConverterOutputFormat, conversion.out / "tosa.mlirbc"
        format = formats.Text if has_variables(path) else formats.Bytecode
        converter.tflite_flatbuffer_to_tosa_mlir(str(path), str(tosa), format)
        if b"tfl\0" in tosa.read_bytes() or format == formats.Text:  # It may name that dialect.
            converter.tflite_flatbuffer_to_tosa_mlir(
                str(path), str(text := conversion.out / "tosa.txt"), formats.Text
            )
            if left := sorted(set(_UNCONVERTED.findall(text.read_text("utf-8")))):
                raise RefusedError(
                    f"The converter from TFLite to TOSA lacks {', '.join(left)}, so IREE never saw "
                    "the model. Give it in another format, such as a SavedModel.",
                    cause=f"no lowering for {', '.join(left)}",
                )
        with mlir.parsed(tosa) as module:
            if saturate(module, quantizers_in(path)):
                steps.append("QUANTIZE made to saturate")
            return Converted(conversion.write(str(module)), steps)

    def load(self, source: Source) -> Reference:
        return TfLiteReference(source.path)

    def load_to_check(self, source: Source) -> Reference:
        """Load it with float weights, since LiteRT would round activations that IREE keeps."""
        widened = source.folder / f"{source.stem}.widened.tflite"
        is_widened = write_with_float_weights(source.path, widened)
        return TfLiteReference(widened if is_widened else source.path)


class TfLiteReference(Reference):
    def __init__(self, path: Path) -> None:
        self._path = path
        self.engine = f"LiteRT {version('ai-edge-litert')} on CPU"
        try:
            self._interpreter = litert.Interpreter(model_path=str(path), num_threads=thread_count())
        except ValueError as error:
            raise RefusedError(
                f"{path.name} is truncated or damaged: LiteRT cannot load it. "
                f"Export or download it again.\n{error}",
                cause="the file is damaged",
            ) from None
        self._entries = {each.function: each for each in entries_in(path)}

    def functions(self) -> list[Function]:
        steps, functions = quantization_steps(self._path), []
        for name, entry in self._entries.items():
            takes, gives = self._tensors(name)
            outputs = (
                output.replace(step=steps.get((entry.subgraph, tensor), 0))
                for output, tensor in zip(_arguments(gives), entry.outputs, strict=True)
            )
            functions.append(Function(name=name, inputs=_arguments(takes), outputs=tuple(outputs)))
        return functions

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        interpreter, (takes, gives) = self._interpreter, self._tensors(function.name)
        if key := self._entries[function.name].signature:
            runner = interpreter.get_signature_runner(key)
            feed = {each["name"]: array for each, array in zip(takes, inputs, strict=True)}

            def call_signature() -> list[Array]:
                results = runner(**feed)
                return [results[each["name"]] for each in gives]

            return call_signature
        given = [(each["index"], array) for each, array in zip(takes, inputs, strict=True)]

        def call() -> list[Array]:
            for index, array in given:
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()  # Does nothing while the shapes stay the same.
            for index, array in given:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(each["index"]) for each in gives]

        return call

    def _tensors(self, function: str) -> tuple[list[Any], list[Any]]:
        """List a function's inputs and outputs in order, by the signature's names if any."""
        entry = self._entries[function]
        if entry.signature is None:
            return self._interpreter.get_input_details(), self._interpreter.get_output_details()
        runner = self._interpreter.get_signature_runner(entry.signature)
        takes, gives = (
            {each["index"]: each | {"name": name} for name, each in side.items()}
            for side in (runner.get_input_details(), runner.get_output_details())
        )
        return [takes[i] for i in entry.inputs], [gives[i] for i in entry.outputs]


def _arguments(tensors: Sequence[Any]) -> tuple[Argument, ...]:
    return tuple(
        Argument(
            name=each["name"],
            type=TensorType(
                tuple(None if size < 0 else int(size) for size in each["shape_signature"]),
                dtype_of(np.dtype(each["dtype"])),
            ),
            quantized=bool(each["quantization"][0]),
        )
        for each in tensors
    )


FRONTEND = TfLite()
