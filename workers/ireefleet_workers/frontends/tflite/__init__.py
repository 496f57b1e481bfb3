"""TFLite, through Arm's converter to TOSA, with LiteRT as the reference."""

import re
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import interpreter as litert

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
from ireefleet_workers.frontends.tflite import flatbuffer, saturation
from ireefleet_workers.runner.wire import RefusedError

_UNCONVERTED = re.compile(r'= "?(tfl\.(?!pseudo_|no_value)\w+)')


class TfLite(Frontend):
    def signatures(self, source: Source) -> list[Function]:
        return TfLiteReference(source.path).functions()

    def convert(self, conversion: Conversion) -> Converted:
        import tosa_converter_for_tflite as converter

        path, steps = conversion.source.path, ["converted to TOSA"]
        if conversion.pins:
            subgraphs = {each.function: each.subgraph for each in flatbuffer.entries_in(path)}
            pins = {subgraphs[pin.function]: pin.inputs for pin in conversion.pins}
            if len(pins) < len(conversion.pins):
                raise RefusedError(SEVERAL_SHAPES)
            flatbuffer.write_pinned(path, pins, path := conversion.out / "pinned.tflite")
            types = (str(type) for pin in conversion.pins for type in pin.inputs)
            steps.append(f"sizes pinned to {', '.join(types)}")
        # The converter's TOSA is not quite IREE's. IREE's parser refuses its text for several
        # operations, and its bytecode for variables.
        formats, tosa = converter.TosaConverterOutputFormat, conversion.out / "tosa.mlirbc"
        format = formats.Text if flatbuffer.has_variables(path) else formats.Bytecode
        converter.tflite_flatbuffer_to_tosa_mlir(str(path), str(tosa), format)
        if b"tfl\0" in tosa.read_bytes() or format == formats.Text:  # It may name that dialect.
            converter.tflite_flatbuffer_to_tosa_mlir(
                str(path), str(text := conversion.out / "tosa.txt"), formats.Text
            )
            if left := sorted(set(_UNCONVERTED.findall(text.read_text("utf-8")))):
                raise RefusedError(
                    f"The converter from TFLite to TOSA lacks {', '.join(left)}, so IREE never saw "
                    "the model. Give it in another format, such as a SavedModel."
                )
        with mlir.parsed(tosa) as module:
            if saturation.saturate(module, flatbuffer.quantizers_in(path)):
                steps.append("QUANTIZE made to saturate")
            return Converted(conversion.write(str(module)), steps)

    def load(self, source: Source) -> Reference:
        return TfLiteReference(source.path)

    def load_to_check(self, source: Source) -> Reference:
        """With dynamic-range quantization, LiteRT would round activations that IREE keeps."""
        widened = source.folder / f"{source.stem}.widened.tflite"
        is_widened = flatbuffer.write_with_float_weights(source.path, widened)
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
                f"Export or download it again.\n{error}"
            ) from None
        self._entries = {each.function: each for each in flatbuffer.entries_in(path)}

    def functions(self) -> list[Function]:
        steps, functions = flatbuffer.quantization_steps(self._path), []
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
        """Its inputs and outputs in the graph's order, under the signature's names, if any."""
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
