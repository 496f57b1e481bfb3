"""From TensorFlow to StableHLO: by the stock passes, or through XLA for what those cannot lower."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.mlir import experimental as tf_mlir
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from ireefleet_jobs.protocol.calls import PinnedFunction
from ireefleet_jobs.tensors.signatures import Argument, Function, split_outside_brackets
from ireefleet_workers.frontends import Conversion
from ireefleet_workers.frontends.mlir import new_context
from ireefleet_workers.frontends.tensorflow.saved_model import (
    SavedModel,
    SavedModelExport,
    operations_in,
)
from ireefleet_workers.runner.wire import RefusedError

_WRITES_A_VARIABLE = re.compile(
    r"Assign.*|Resource(Scatter|Apply|SparseApply|StridedSliceAssign).*"
)


def lower_stock(model: SavedModel, conversion: Conversion) -> str:
    """The passes of `iree-import-tf`, run here, where TensorFlow is already loaded."""
    names = ",".join(model.exports)
    if model.is_object_graph:
        try:
            dialect = tf_mlir.convert_saved_model(str(model.path), names, False)
        except tf.errors.InvalidArgumentError as error:
            if "structured value" not in error.message:
                raise
            # The importer knows tuples, lists and dictionaries, but not a namedtuple or None.
            flat = {name: export.flat() for name, export in model.exports.items()}
            return _lower_wrappers(flat, model.exports.values(), conversion)
        return _lower(dialect, conversion)
    dialect = tf_mlir.convert_saved_model_v1(
        str(model.path),
        names,
        tags=",".join(model.tags),
        lift_variables=True,
        include_variables_in_initializers=False,
        upgrade_legacy=False,
        show_debug_info=False,
    )
    lowered = _lower(dialect, conversion)
    for export in model.exports.values():
        lowered = _in_order_of_names(export.function, dialect, lowered)
    return lowered


def lower_pinned(model: SavedModel, conversion: Conversion) -> str:
    """The same passes, on functions of fixed shapes that call the model's and share its state."""
    pinned = {pin.name: model.pinned(pin) for pin in conversion.pins}
    exports = (model.exports[pin.function] for pin in conversion.pins)
    return _lower_wrappers(pinned, exports, conversion)


def _lower_wrappers(
    functions: Mapping[str, Any], wrapped: Iterable[SavedModelExport], conversion: Conversion
) -> str:
    wrapper = tf.Module()
    wrapper._state = [variable for export in wrapped for variable in export.concrete.variables]
    for name, function in functions.items():
        setattr(wrapper, name, function)
    path = str(conversion.out / "wrapped")
    tf.saved_model.save(wrapper, path, signatures={})
    names = ",".join(functions)
    return _lower(tf_mlir.convert_saved_model(path, names, False), conversion)


def _lower(dialect: str, conversion: Conversion) -> str:
    conversion.note_dialect(".tf.mlir", dialect)
    lowered: str = tf_mlir.run_pass_pipeline(dialect, "tf-lower-to-mlprogram-and-hlo", False)
    if left := sorted(set(re.findall(r'"(tf\.\w+)"\(', lowered))):
        raise RefusedError(
            f"TensorFlow cannot lower these operations to StableHLO: {', '.join(left)}.",
            cause=f"no lowering for {', '.join(left)}",
        )
    return _globals_first(lowered)


def _globals_first(module: str) -> str:
    """IREE fails to compile a store to a variable that is declared further down."""
    opening, *rest = module.splitlines(keepends=True)
    return opening + "".join(
        sorted(rest, key=lambda line: not line.startswith("  ml_program.global "))
    )


def _in_order_of_names(function: Function, dialect: str, lowered: str) -> str:
    """Put a signature behind a function that takes and returns its tensors sorted by name.

    TensorFlow emits them in the order of a hash table, and only its own dialect says which
    is which. IREE cannot parse that dialect, so this reads text.
    """
    symbol = rf'@(?:{re.escape(function.name)}|"{re.escape(function.name)}")'
    original = re.search(rf'^.*exported_names = \["{re.escape(function.name)}"\].*$', dialect, re.M)
    header = re.search(
        rf"^  func\.func ({symbol})\((.*?)\)(?: -> \(?(.*?)\)?)? \{{$", lowered, re.M
    )
    assert original and header, f"the importer dropped {function.name}"
    emitted = re.findall(r'index_path = \["(.*?)"\]', original[0])
    takes = split_outside_brackets(header[2])
    gives = split_outside_brackets(header[3] or "")

    def order(arguments: Sequence[Argument], names: list[str]) -> list[int]:
        return [names.index(argument.name) for argument in arguments]

    inputs = order(function.inputs, emitted[: len(takes)])
    outputs = order(function.outputs, emitted[len(takes) :])
    inner = f'@"{function.name}.unordered"'
    values, types = (
        zip(*(each.split(": ", 1) for each in takes), strict=True) if takes else ((), ())
    )
    results = ", ".join(gives[i] for i in outputs)
    wrapper = (
        f"  func.func {header[1]}({', '.join(takes[i] for i in inputs)}) -> ({results}) {{\n"
        f"    %r:{len(gives)} = call {inner}({', '.join(values)})"
        f" : ({', '.join(types)}) -> ({', '.join(gives)})\n"
        f"    return {', '.join(f'%r#{i}' for i in outputs)} : {results}\n  }}\n"
    )
    renamed = header[0].replace(header[1], f"private {inner}", 1)
    return lowered[: header.start()] + wrapper + renamed + lowered[header.end() :]


def lower_through_xla(model: SavedModel, conversion: Conversion) -> str:
    """Lower the functions of all the pins into one module."""
    from iree.compiler import ir

    with new_context(), ir.Location.unknown():
        merged = ir.Module.create()
        for index, pin in enumerate(conversion.pins):
            module = ir.Module.parse(_lower_by_xla(model, pin))
            _rename_functions(module, pin, f"pin{index}.")
            for function in list(module.body.operations):
                merged.body.append(function)
        return str(merged.operation.get_asm(enable_debug_info=True))


def _lower_by_xla(model: SavedModel, pin: PinnedFunction) -> str:
    traced = model.pinned(pin).get_concrete_function()
    if any(map(_WRITES_A_VARIABLE.fullmatch, operations_in(traced))):
        raise RefusedError(f"{pin.function} changes a variable, which that route would freeze.")
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    examples = [tf.zeros(type.shape, type.dtype.numpy) for type in pin.inputs]
    compiled = tf.function(lambda *tensors: frozen(*tensors), jit_compile=True, autograph=False)
    return str(compiled.experimental_get_compiler_ir(*examples)(stage="stablehlo"))


def _rename_functions(module: Any, pin: PinnedFunction, prefix: str) -> None:
    """`main` gets the pin's name, and the others the prefix, so that pins can share a module."""
    from iree.compiler.ir import SymbolTable

    for function in module.body.operations:
        old = function.attributes["sym_name"].value
        inputs = function.attributes["function_type"].value.inputs
        # XLA folds an input that it needs as a constant, such as a size, into the code.
        if old == "main" and len(inputs) != len(pin.inputs):
            problem = f"XLA needs the value of an input of {pin.function} at compile time."
            raise RefusedError(problem)
        new = pin.name if old == "main" else prefix + old
        for user in module.body.operations:
            SymbolTable.replace_all_symbol_uses(old, new, user.operation)
        SymbolTable.set_symbol_name(function, new)
