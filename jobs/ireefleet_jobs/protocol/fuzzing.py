"""The steps that make programs to look for faults with."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.protocol.tasks import Answer, Request
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.tensors.sources import StoredTensor

ANY_USE = ""
"""The trait that every node has."""


class Catalogued(Answer):
    digest: Digest = ""
    """Of the examples."""
    ops: tuple[str, ...] = ()
    """The operators of which a node can be made that both references run alike."""


class CatalogueRequest(Request):
    step = Step.CATALOGUE
    answer_type = Catalogued
    rank = 4
    uses_toolchain = False


class Steering(Value):
    """What the next programs are to be like."""

    ops: tuple[str, ...]
    most_nodes: int
    odds: dict[str, dict[str, float]] = {}
    """By operator and trait: the chance that such a node is taken, where that is less than 1."""
    followers: tuple[int, ...] = ()
    """For each of `ops`, a bit for each that has used its result in a program that passed."""


class GeneratedNode(Value):
    op: str
    traits: tuple[str, ...]
    """What sets it apart from other nodes of its operator, such as `rank=5` or `mode=reflect`."""
    feeders: tuple[str, ...]
    """The operators whose results it uses."""


class GeneratedProgram(Value):
    number: int
    model: Model
    nodes: tuple[GeneratedNode, ...]
    """In the model's order."""
    inputs: tuple[StoredTensor, ...]
    expect: tuple[StoredTensor, ...]
    """Both references give these."""
    rtol: float
    """Several times as much as other rounding can change the outputs by."""


class Generated(Answer):
    programs: tuple[GeneratedProgram, ...] = ()


class GenerateRequest(Request):
    step = Step.GENERATE
    revision = 2
    answer_type = Generated
    rank = 4
    uses_toolchain = False

    catalogue: Digest
    seed: int
    numbers: tuple[int, ...]
    """With the seed and the steering, its number settles a program."""
    steering: Steering

    def own_inputs(self) -> set[Digest]:
        return {self.catalogue}
