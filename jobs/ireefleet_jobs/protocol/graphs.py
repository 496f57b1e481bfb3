"""A program as operations and the values between them, whatever its format.

Both are known by their positions in a `Graph`, which reading the same file always gives again.
"""

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.types import TensorType


class GraphValue(Value):
    """An input, a weight, or a result of an operation."""

    type: TensorType | None = None
    is_tensor: bool = False
    """It can be passed to a function and compared, although its rank may be unknown."""


class Operation(Value):
    op: str
    name: str
    location: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    is_constant: bool = False
    reads_only_shapes: bool = False


class Graph(Value):
    operations: tuple[Operation, ...] = ()
    """Each comes after those whose results it uses."""
    values: tuple[GraphValue, ...] = ()
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


class Piece(Value):
    """Some operations, with the values that enter and leave them. Weights come along unlisted."""

    operations: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    constants: tuple[int, ...] = ()
    """Values of other operations, which are written into the piece."""
