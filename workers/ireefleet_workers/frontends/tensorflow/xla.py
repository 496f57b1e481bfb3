"""The route through XLA, for what the stock passes cannot lower, such as LSTMs and `top_k`."""

import re

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from ireefleet_jobs.protocol.tasks import PinnedFunction
from ireefleet_workers.frontends import Conversion
from ireefleet_workers.frontends.tensorflow.saved_model import SavedModel, operations_in
from ireefleet_workers.runner.wire import RefusedError

_WRITES_A_VARIABLE = re.compile(
    r"Assign.*|Resource(Scatter|Apply|SparseApply|StridedSliceAssign).*"
)


def lower_through_xla(model: SavedModel, conversion: Conversion) -> str:
    return "\n".join(_lower(model, pin, index) for index, pin in enumerate(conversion.pins))


def _lower(model: SavedModel, pin: PinnedFunction, index: int) -> str:
    """One pin as functions with names of their own, so that several can share a module."""
    traced = model.pinned(pin).get_concrete_function()
    if any(map(_WRITES_A_VARIABLE.fullmatch, operations_in(traced))):
        raise RefusedError(f"{pin.function} changes a variable, which that route would freeze.")
    frozen = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    examples = [tf.zeros(type.shape, type.dtype.numpy) for type in pin.inputs]
    compiled = tf.function(lambda *tensors: frozen(*tensors), jit_compile=True, autograph=False)
    text = compiled.experimental_get_compiler_ir(*examples)(stage="stablehlo")

    lines = [line for line in text.splitlines() if not re.match(r"module |\}", line)]
    body = re.sub(r"#loc(\d*)\b", rf"#pin{index}_loc\1", "\n".join(lines))
    for symbol in re.findall(r"func\.func (?:\w+ )?@([^(\s]+)", body):
        name = pin.name if symbol == "main" else f"pin{index}.{symbol.strip(chr(34))}"
        body = re.sub(rf"@{re.escape(symbol)}(?![\w.$])", f'@"{name}"', body)
    # XLA folds an input that it needs as a constant, such as a size, into the code.
    header = re.search(rf'func\.func (?:public )?@"{re.escape(pin.name)}".*', body)
    if not header or len(re.findall(r"%arg\d+:", header[0])) != len(pin.inputs):
        raise RefusedError(f"XLA needs the value of an input of {pin.function} at compile time.")
    return body
