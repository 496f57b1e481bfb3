"""ONNX, through IREE's importer, with onnxruntime as the reference."""

from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from ireefleet_jobs.tensors.files import ONNX_DTYPES
from ireefleet_jobs.tensors.signatures import Argument, Function, not_a_tensor
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.frontends import (
    PARAMETER_SCOPE,
    Conversion,
    Converted,
    Frontend,
    Reference,
    Source,
)
from ireefleet_workers.frontends.onnx_reference import REARRANGING, OnnxEvaluator, OnnxReference
from ireefleet_workers.runner.wire import RefusedError

_OLDEST_OPSET = 17
"""IREE lacks lowerings for older versions of common operators."""
_ARCHIVE_FROM = 4 << 20
"""Bytes of model. Below that, a module that stands alone is worth more than the saving."""
_NO_NAMES = ("None", "?", "-1", "*", "unknown")
"""What exporters write for a size that they know nothing of. Two such sizes are unrelated."""
_NOT_TENSORS = {
    "sequence_type": "a sequence",
    "optional_type": "optional",
    "map_type": "a map",
    "sparse_tensor_type": "a sparse tensor",
}
_KEEPING_VALUES = (*REARRANGING, "Transpose")
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear")
PROTOBUF_LIMIT = (2 << 30) - (64 << 20)


class Onnx(Frontend):
    def preload(self) -> None:
        import iree.compiler.tools.import_onnx.__main__  # noqa: F401

    def signatures(self, source: Source) -> list[Function]:
        graph = read_model(source).graph
        inputs, outputs = (map(argument_of, side) for side in (inputs_of(graph), graph.output))
        steps = _quantization_steps(graph)
        stepped = tuple(each.replace(step=steps.get(each.name, 0)) for each in outputs)
        function = Function(name=graph.name, inputs=tuple(inputs), outputs=stepped)
        return [function.replace(defect=_defect_of(graph))]

    def convert(self, conversion: Conversion) -> Converted:
        from iree.compiler.tools.import_onnx import __main__ as importer

        source, steps, options = conversion.source, [], []
        model = read_model(source)
        conversion.note_dialect(".onnx.txt", onnx.helper.printable_graph(model.graph))
        if model.functions:  # Before the opset is upgraded, which would leave theirs behind.
            model = onnx.inliner.inline_local_functions(model)
            steps.append("local functions inlined")
        _complete_outputs(model)
        if conversion.pins:
            steps.append(_pin(model, conversion))
        size = sum(path.stat().st_size for path in {source.path, *_data_files(source, model)})
        if size < PROTOBUF_LIMIT:
            onnx.load_external_data_for_model(model, str(source.folder))
            model = _upgrade(model, steps)
        else:
            options.append("--large-model")
        onnx.save(model, prepared := source.folder / f"{source.stem}.prepared.onnx")

        path, archive = (conversion.out / f"{source.stem}.{suffix}" for suffix in ("mlir", "irpa"))
        if size >= _ARCHIVE_FROM:
            options += ["--externalize-params", f"--save-params-to={archive}"]
            options += [f"--params-scope={PARAMETER_SCOPE}", "--num-elements-threshold=1024"]
        importer.main(importer.parse_arguments([str(prepared), "-o", str(path), *options]))
        if not archive.exists():
            return Converted(path, steps)
        return Converted(path, [*steps, "weights moved to a parameter archive"], archive)

    def load(self, source: Source) -> Reference:
        return OnnxReference(source.path, read_model(source))

    def load_to_check(self, source: Source) -> Reference:
        model = read_model(source)
        for value in (*inputs_of(model.graph), *model.graph.output):
            dtype = ONNX_DTYPES.get(value.type.tensor_type.elem_type)
            if dtype and not dtype.is_native:
                return OnnxEvaluator(source.path, model, f"it exchanges no {dtype} with numpy.")
        try:
            return OnnxReference(source.path, model)
        except Exception as error:  # Its errors share no base class of their own.
            return OnnxEvaluator(source.path, model, str(error).strip())


def read_model(source: Source) -> Any:
    name = source.model.name
    try:
        model = onnx.load(source.path, format="protobuf", load_external_data=False)
    except DecodeError:
        model = None
    if model is None or not model.HasField("graph") or not model.opset_import:
        raise RefusedError(
            f"{name} is truncated, or is not an ONNX model. Export or download it again."
        )
    for path in _data_files(source, model):
        if not path.is_file():
            raise RefusedError(
                f"{name} keeps weights in {path.name}, which is missing. Put it beside {name}."
            )
    model.graph.name = model.graph.name or "main"
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0 or dim.dim_param in _NO_NAMES:  # IREE would take -1 for a size.
                dim.Clear()
    return model


def _data_files(source: Source, model: Any) -> set[Path]:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    return {source.folder / entry.value for entry in entries if entry.key == "location"}


def inputs_of(graph: Any) -> list[Any]:
    """Older models list their weights among the inputs."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def argument_of(value: Any) -> Argument:
    tensor = value.type.tensor_type
    if tensor.elem_type not in ONNX_DTYPES or not tensor.HasField("shape"):
        return Argument(name=value.name)
    dims = tensor.shape.dim
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims
    )
    type = TensorType(shape, ONNX_DTYPES[tensor.elem_type])
    return Argument(name=value.name, type=type, dims=tuple(d.dim_param for d in dims))


def _defect_of(graph: Any) -> str:
    for side, values in (("input", inputs_of(graph)), ("output", graph.output)):
        for value in values:
            if value.type.WhichOneof("value") in _NOT_TENSORS:
                return not_a_tensor(side, value.name, _NOT_TENSORS[value.type.WhichOneof("value")])
            if value.type.tensor_type.elem_type == onnx.TensorProto.STRING:
                return not_a_tensor(side, value.name, "a tensor of strings")
    return ""


def _quantization_steps(graph: Any) -> dict[str, float]:
    """The step of each output that the model computes, quantizes, and then only rearranges."""
    makers = {name: node for node in graph.node for name in node.output}
    scales = {each.name: each for each in graph.initializer if not each.external_data}

    def maker(name: str) -> Any:
        while name in makers and makers[name].op_type in _KEEPING_VALUES:
            name = makers[name].input[0]
        return makers[name] if name in makers and name == makers[name].output[0] else None

    def is_rounded(node: Any) -> bool:
        """A model that only quantizes its input has nothing before it that rounds."""
        if node and node.op_type in _QUANTIZING:
            return maker(node.input[0]) is not None
        return bool(node) and node.op_type.startswith("QLinear")

    steps = {}
    for output in graph.output:
        node = maker(output.name)
        dtype = ONNX_DTYPES.get(output.type.tensor_type.elem_type)
        if is_rounded(node) and dtype and dtype.is_exact:
            steps[output.name] = 1.0
        elif node and node.op_type == "DequantizeLinear" and is_rounded(maker(node.input[0])):
            scale = scales.get(node.input[1])
            steps[output.name] = float(abs(onnx.numpy_helper.to_array(scale)).max()) if scale else 0
    return steps


def _complete_outputs(model: Any) -> None:
    """onnxruntime takes an output with no type or no shape, but IREE's importer does not."""
    lacking = [each for each in model.graph.output if not each.type.tensor_type.HasField("shape")]
    inferred = onnx.shape_inference.infer_shapes(model).graph if lacking else model.graph
    known = {each.name: each.type for each in (*inferred.output, *inferred.value_info)}
    for output in lacking:
        output.type.CopyFrom(known[output.name])
        if not output.type.tensor_type.HasField("shape"):
            raise RefusedError(
                f"The output {output.name} has no shape, and ONNX cannot infer even its rank, "
                "which IREE needs. State its shape in the model."
            )


def _pin(model: Any, conversion: Conversion) -> str:
    types = conversion.pinned_types()
    for value, type in zip(inputs_of(model.graph), types, strict=True):
        value.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, type.shape)
        )
    del model.graph.value_info[:]
    return f"sizes pinned to {', '.join(map(str, types))}"


def _upgrade(model: Any, steps: list[str]) -> Any:
    opset = next(
        (each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), None
    )
    if opset is None or opset >= _OLDEST_OPSET:
        return model
    try:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        print(error)  # The model may well import as it is.
        steps.append(f"opset {opset} kept, since ONNX could not upgrade it")
    else:
        steps.append(f"opset {opset} upgraded to {_OLDEST_OPSET}")
    return model


FRONTEND = Onnx()
