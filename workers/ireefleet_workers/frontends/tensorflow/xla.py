"""The route through XLA, for what the stock passes cannot lower, such as LSTMs and `top_k`."""

import re
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from ireefleet_jobs.protocol.calls import PinnedFunction
from ireefleet_workers.frontends import Conversion
from ireefleet_workers.frontends.mlir import new_context
from ireefleet_workers.frontends.tensorflow.saved_model import SavedModel, operations_in
from ireefleet_workers.runner.wire import RefusedError

_WRITES_A_VARIABLE = re.compile(
    r"Assign.*|Resource(Scatter|Apply|SparseApply|StridedSliceAssign).*"
)


def lower_through_xla(model: SavedModel, conversion: Conversion) -> str:
    """One module, with the functions of all the pins."""
    from iree.compiler import ir

    with new_context(), ir.Location.unknown():
        merged = ir.Module.create()
        for index, pin in enumerate(conversion.pins):
            module = ir.Module.parse(_lower(model, pin))
            _rename_functions(module, pin, f"pin{index}.")
            for function in list(module.body.operations):
                merged.body.append(function)
        return str(merged.operation.get_asm(enable_debug_info=True))


def _lower(model: SavedModel, pin: PinnedFunction) -> str:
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
