"""The step `reference`: ask a model's own framework for the right outputs."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.calls import BoundCall, stored_in
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.tensors.sources import StoredTensor
from ireefleet_jobs.tensors.traits import Traits


class Referenced(Answer):
    outputs: tuple[tuple[StoredTensor, ...], ...] = ()
    traits: tuple[tuple[Traits, ...], ...] = ()
    """Both for each call."""


class ReferenceRequest(Request):
    step = Step.REFERENCE
    answer_type = Referenced
    rank = 1
    uses_toolchain = False

    model: Model
    calls: tuple[BoundCall, ...]

    def own_inputs(self) -> set[Digest]:
        return {*self.model.files.values(), *stored_in(self.calls)}
