"""Calls of a program with their tensors, as the steps that run it take them."""

from collections.abc import Iterator

from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.resolve.job import Parameters
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import Expected, StoredTensor, Tensor
from ireefleet_jobs.tensors.types import TensorType


class BoundCall(Value):
    """A call whose tensors are in the function's order and have been checked against it."""

    function: Function
    inputs: tuple[Tensor, ...]
    expect: tuple[Expected, ...] | None = None
    are_inputs_ours: bool = False
    """The case gave none, so they were made up."""

    @property
    def input_types(self) -> str:
        return ", ".join(str(each.type) for each in self.inputs)


class PinnedFunction(Value):
    """A function fixed to the input types of a call, and its name in the module."""

    name: str
    function: str
    inputs: tuple[TensorType, ...]


class Execution(Value):
    """Calls to make on one fresh instance of a compiled module."""

    module: Digest
    parameters: tuple[Parameters, ...]
    driver: str | None
    calls: tuple[BoundCall, ...]
    built: tuple[Function, ...]
    """For each call, its function as compiled: a demotion may have changed the types."""

    def inputs(self) -> set[Digest]:
        return {self.module, *(p.digest for p in self.parameters), *stored_in(self.calls)}


def stored_in(calls: tuple[BoundCall, ...]) -> Iterator[Digest]:
    for call in calls:
        yield from (
            t.digest for t in (*call.inputs, *(call.expect or ())) if isinstance(t, StoredTensor)
        )
        yield from (o.selection.scores.digest for o in call.function.outputs if o.selection)
