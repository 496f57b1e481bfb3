"""The step `compare`: find out which runs of one case agree."""

from pydantic import AliasChoices, Field

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.tensors.comparison import Tolerance


class Compared(Answer):
    groups: tuple[tuple[int, ...], ...] = Field(
        (), validation_alias=AliasChoices("groups", "camps")
    )
    """The indices of the runs, in groups that agree. Format 1 stored them as `camps`."""
    difference: str = ""
    """Between the first two groups."""


class CompareRequest(Request):
    step = Step.COMPARE
    answer_type = Compared
    rank = 0
    uses_toolchain = False

    runs: tuple[tuple[Output, ...], ...]
    tolerance: Tolerance
    conversions: dict[str, str]

    def own_inputs(self) -> set[Digest]:
        return {output.artifact for outputs in self.runs for output in outputs}
