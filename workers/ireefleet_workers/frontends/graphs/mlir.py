"""MLIR as a graph of the operations at the top level of its functions."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from iree.compiler import ir, passmanager

from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.protocol.graphs import GraphValue, Operation, Piece
from ireefleet_jobs.tensors.signatures import parse_arguments
from ireefleet_workers.frontends import Source
from ireefleet_workers.frontends.graphs import STEM, Cut, ProgramGraph
from ireefleet_workers.frontends.mlir import is_public_function, new_context, parsed
from ireefleet_workers.runner.wire import RefusedError

_CONSTANTS = re.compile(
    r".*\.(constant(\..*)?|const(_shape)?|literal)|onnx\.Constant|tensor\.empty|torch\.prim\.List.*"
)
_READS_ONLY_SHAPES = ("onnx.Shape", "onnx.Size", "tensor.dim", "stablehlo.get_dimension_size")
_FILLS_IN_PART = ("tensor.insert_slice", "tensor.insert")
_MOST_FACTORS = 1 << 20


class MlirGraph(ProgramGraph):
    def __init__(self, source: Source, function: str) -> None:
        super().__init__()
        self._path, self._context = source.path, new_context()
        with parsed(source.path, self._context) as module:
            self._module = module
            _inline_calls(module)
        self._public = [
            op.operation for op in module.body.operations if is_public_function(op.operation)
        ]
        self._ops: list[Any] = []
        self._originals: list[Any] = []
        self._partly_filled: set[Any] = set()
        self._lines = source.path.read_bytes().split(b"\n")
        named = [op for op in self._public if op.attributes["sym_name"].value == function]
        self._functions = named or self._public
        for each in self._functions:
            self._add_function(each)

    def operation_at(self, imported: Path, line: int) -> int | None:
        for index, op in enumerate(self._ops):
            if any(self._line_of(inner) == line for inner in _with_nested(op)):
                return index
        return None

    def write(self, cut: Cut, out: Path) -> tuple[str, list[str]]:
        with self._context, ir.Location.unknown():
            self._add_main(cut)
            self._ops, self._originals, self.index_of = [], [], {}
            for function in self._public:
                function.erase()
            _run_passes(self._module, "symbol-dce")
            try:
                self._module.operation.verify()
            except ir.MLIRError as error:
                raise RefusedError(f"These operations cannot stand alone. {error}") from None
            path = out / f"{STEM}.mlir"
            path.write_text(str(self._module), encoding="utf-8")
        return path.name, ["" for piece in cut.pieces for _ in piece.inputs]

    def _add_function(self, function: Any) -> None:
        blocks, name = function.regions[0].blocks, function.attributes["sym_name"].value
        if len(blocks) > 1:
            raise RefusedError(
                f"@{name} branches between blocks, and only straight code can be cut."
            )
        self.inputs += [self._add(argument) for argument in blocks[0].arguments]
        *body, end = (op.operation for op in blocks[0].operations)
        for op in body:
            self._add_operation(op)
        self.outputs += [self.index_of[value] for value in end.operands]

    def _add_operation(self, op: Any) -> None:
        kind = op.attributes["name"].value if op.name == "torch.operator" else op.name
        used = (value for inner in _with_nested(op) for value in inner.operands)
        inputs = tuple(dict.fromkeys(self.index_of[v] for v in used if v in self.index_of))
        # What is only partly written would differ from run to run, so it is never compared.
        is_undefined = kind == "tensor.empty" or (
            kind in _FILLS_IN_PART and op.operands[1] in self._partly_filled
        )
        if is_undefined:
            self._partly_filled.update(op.results)
        self._ops.append(op)
        operation = Operation(
            op=kind,
            name=self._name_of(op),
            location=self._location_of(op),
            inputs=inputs,
            outputs=tuple(self._add(each, can_cross=not is_undefined) for each in op.results),
            is_constant=bool(_CONSTANTS.fullmatch(kind)),
            reads_only_shapes=kind in _READS_ONLY_SHAPES,
        )
        self.operations.append(operation)

    def _add(self, value: Any, *, can_cross: bool = True) -> int:
        self._originals.append(value)
        arguments = parse_arguments(str(value.type))
        if len(arguments) != 1 or not arguments[0].type:
            return self.add_value(value, GraphValue())
        is_tensor = can_cross and not arguments[0].scalar
        return self.add_value(value, GraphValue(type=arguments[0].type, is_tensor=is_tensor))

    def _line_of(self, op: Any) -> int | None:
        place = re.search(rf'{re.escape(self._path.name)}":(\d+)', str(op.location))
        return int(place[1]) if place else None

    def _location_of(self, op: Any) -> str:
        text = str(op.location).removeprefix("loc(").removesuffix(")").replace('"', "")
        return shorten(text.replace(f"{self._path.parent}/", ""), 200)

    def _name_of(self, op: Any) -> str:
        """What the text calls its result."""
        line = self._line_of(op)
        text = self._lines[line - 1] if line and line <= len(self._lines) else b""
        named = re.match(rb"\s*(%[\w$.-]+)[:,\s]", text)
        return named[1].decode() if named and len(op.results) else ""

    def _add_main(self, cut: Cut) -> None:
        first = self._functions[0]
        inputs = [self._originals[v].type for piece in cut.pieces for v in piece.inputs]
        outputs = [self._originals[v].type for piece in cut.pieces for v in piece.outputs]
        # ONNX's operations are read by the opset that their function states.
        attributes = {
            n: first.attributes[n] for n in _attribute_names(first) if n.startswith("torch.")
        }
        attributes["sym_name"] = ir.StringAttr.get("main")
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, outputs))
        with ir.InsertionPoint(first):
            main = ir.Operation.create(first.name, attributes=attributes, regions=1)
        block = main.regions[0].blocks.append(*inputs)
        arguments, returned = iter(block.arguments), []
        with ir.InsertionPoint(block):
            for piece in cut.pieces:
                made = {value: next(arguments) for value in piece.inputs}
                self._copy(piece, made, cut)
                returned += [made[value] for value in piece.outputs]
            *_, end = first.regions[0].blocks[0].operations
            ir.Operation.create(end.operation.name, operands=returned)

    def _copy(self, piece: Piece, made: dict[int, Any], cut: Cut) -> None:
        for index in piece.operations:
            copy, operation = self._ops[index].clone(), self.operations[index]
            for inner in _with_nested(copy.operation):
                for slot, operand in enumerate(inner.operands):
                    if operand in self.index_of:
                        inner.operands[slot] = made[self.index_of[operand]]
            for value, result in zip(operation.outputs, copy.results, strict=True):
                is_exact = operation.is_constant or not self.values[value].is_tensor
                made[value] = result if is_exact else self._with_noise(result, value, cut)

    def _with_noise(self, result: Any, value: int, cut: Cut) -> Any:
        """Multiply a value by noise, if it is a builtin tensor of a known size."""
        type = self.values[value].type
        noise = cut.noise_for(type.dtype if type else None)
        if not (noise and type and type.is_static and isinstance(result.type, ir.RankedTensorType)):
            return result
        if type.count > _MOST_FACTORS or not type.dtype.is_native:
            one = ir.FloatAttr.get(result.type.element_type, 1 - noise / (1 + value % 2))
            factors = ir.DenseElementsAttr.get_splat(result.type, one)
        else:
            drawn = np.random.default_rng(value).uniform(1 - noise, 1, type.static_shape)
            factors = ir.DenseElementsAttr.get(
                np.asarray(drawn, type.dtype.numpy), type=result.type
            )
        constant = ir.Operation.create(
            "arith.constant", [result.type], attributes={"value": factors}
        )
        return ir.Operation.create("arith.mulf", [result.type], [result, constant.result]).result


def read(source: Source, function: str) -> ProgramGraph:
    return MlirGraph(source, function)


def _attribute_names(op: Any) -> list[str]:
    return [op.attributes[index].name for index in range(len(op.attributes))]


def _with_nested(op: Any) -> Iterator[Any]:
    yield op
    for block in (block for region in op.regions for block in region.blocks):
        for inner in block.operations:
            yield from _with_nested(inner.operation)


def _inline_calls(module: Any) -> None:
    """Inline every call, so that none is blamed for all that its function does."""
    if any(op.name.endswith(".call") for op in _with_nested(module.operation)):
        _run_passes(module, "inline{default-pipeline=cse}")


def _run_passes(module: Any, passes: str) -> None:
    try:
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
    except ir.MLIRError as error:
        raise RefusedError(f"MLIR cannot rearrange it. {error}") from None
