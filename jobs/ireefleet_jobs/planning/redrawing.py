"""Other ranges to draw random inputs from, for a model on which the usual ones prove little."""

from collections.abc import Sequence

from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import RandomTensor, Tensor, drawn

FLOAT_RANGES = ((0.1, 1.0), (-8, 8), (4, 16), (0, 256), (-1.0, -0.1), (-0.01, 0.01), (256, 1024))
"""In the order in which they are tried. Between them they suit logarithms, roots, thresholds,
raw pixels, and exponentials that would overflow."""

_COUNTS = (5, 9)
_OPERANDS = (1, 8)
_PIXELS = (0, 256)
_SEEDS_APART = 1000


def has_random_inputs(calls: Sequence[BoundCall]) -> bool:
    """Whether we chose the values of any input."""
    return any(
        call.are_inputs_ours or any(isinstance(each, RandomTensor) for each in call.inputs)
        for call in calls
    )


def with_wider_integers(call: BoundCall) -> BoundCall:
    """The call with integers beyond 0 and 1, on which no loop turns and `and` passes for `mul`."""
    inputs = []
    for tensor, argument in zip(call.inputs, call.function.inputs, strict=True):
        if isinstance(tensor, RandomTensor) and _has_usual_range(tensor):
            wider = _integer_range(tensor, argument, call.function)
            tensor = tensor.replace(low=wider[0], high=wider[1]) if wider else tensor
        inputs.append(tensor)
    return call.replace(inputs=tuple(inputs))


def with_floats_from(call: BoundCall, low: float, high: float) -> BoundCall:
    """The call with its random floats drawn anew from one of `FLOAT_RANGES`."""

    def redrawn(tensor: Tensor) -> Tensor:
        if not (isinstance(tensor, RandomTensor) and _has_usual_range(tensor)):
            return tensor
        seed = tensor.seed + _SEEDS_APART * (1 + FLOAT_RANGES.index((low, high)))
        if tensor.type.dtype.is_exact:
            return tensor.replace(seed=seed)
        return drawn(tensor.type, seed, low, high)

    return call.replace(inputs=tuple(map(redrawn, call.inputs)))


def _has_usual_range(tensor: RandomTensor) -> bool:
    """A range that the case states is the user's choice, and stays."""
    usual = drawn(tensor.type, tensor.seed)
    return (tensor.low, tensor.high) == (usual.low, usual.high)


def _integer_range(
    tensor: RandomTensor, argument: Argument, function: Function
) -> tuple[int, int] | None:
    """None for what may be a mask or a token of a network, which 0 and 1 suit."""
    dtype = tensor.type.dtype
    if dtype.kind not in ("int", "uint") or dtype.is_packed or "mask" in argument.name.lower():
        return None
    if tensor.type.count == 1:
        return _COUNTS
    if all(each.type and each.type.dtype.is_exact for each in function.outputs):
        return _OPERANDS
    return _PIXELS if dtype.name == "ui8" else None
