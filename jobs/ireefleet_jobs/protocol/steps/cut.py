"""The step `cut`: write some of a program's operations as a program of their own."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.graphs import Piece
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.tensors.sources import StoredTensor
from ireefleet_jobs.tensors.types import TensorType


class CutOut(Answer):
    model: Model | None = None
    """Its one function takes the pieces' inputs in order, and returns their outputs."""
    input_names: tuple[str, ...] = ()


class CutRequest(Request):
    step = Step.CUT
    answer_type = CutOut
    uses_bindings = True
    rank = 4

    model: Model
    function: str
    pieces: tuple[Piece, ...]
    """They share nothing but weights."""
    types: dict[int, TensorType]
    """Of their inputs and outputs. A value with none keeps the program's own."""
    examples: dict[int, TensorType]
    """Sizes that each dynamic input can have."""
    constants: dict[int, StoredTensor]
    has_noise: bool
    """Each operation's results are disturbed a little, as by another way of rounding."""

    def own_inputs(self) -> set[Digest]:
        return {*self.model.files.values(), *(each.digest for each in self.constants.values())}
