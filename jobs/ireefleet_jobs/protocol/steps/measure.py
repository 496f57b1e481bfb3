"""The step `measure`: say how far each of some tensors is from the one that it should be."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.deviation import Deviation
from ireefleet_jobs.tensors.sources import StoredTensor, Tensor


class Measured(Answer):
    deviations: tuple[Deviation, ...] = ()


class MeasureRequest(Request):
    step = Step.MEASURE
    answer_type = Measured
    rank = 0
    uses_toolchain = False

    pairs: tuple[tuple[Tensor, Tensor], ...]
    """What was got, and what was wanted."""
    tolerance: Tolerance
    conversions: dict[str, str]

    def own_inputs(self) -> set[Digest]:
        tensors = (each for pair in self.pairs for each in pair)
        return {each.digest for each in tensors if isinstance(each, StoredTensor)}
