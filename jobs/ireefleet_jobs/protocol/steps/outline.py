"""The step `outline`: list a program's operations."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.graphs import Graph
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Model


class DiagnosticPlace(Value):
    """The line of the compiler's input that an error names."""

    source: Digest
    line: int


class Outlined(Answer):
    graph: Graph = Graph()
    suspect: int | None = None
    """The operation that the diagnostic seems to be about."""


class OutlineRequest(Request):
    step = Step.OUTLINE
    answer_type = Outlined
    uses_bindings = True
    rank = 4

    model: Model
    function: str
    """Empty for all of them."""
    diagnostic: DiagnosticPlace | None

    def own_inputs(self) -> set[Digest]:
        return {*self.model.files.values(), *([self.diagnostic.source] if self.diagnostic else ())}
