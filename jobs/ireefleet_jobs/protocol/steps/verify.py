"""The step `verify`: run a case on a device, and judge its outputs."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.calls import Execution
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.results.report import Output, RunCost
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.metrics import Metrics
from ireefleet_jobs.tensors.traits import Traits


class Verified(Answer):
    compared: bool = False
    outputs: tuple[Output, ...] = ()
    metrics: Metrics | None = None
    wrong_outputs: tuple[str, ...] = ()
    unchecked_outputs: tuple[str, ...] = ()
    cost: RunCost | None = None
    traits: tuple[Traits, ...] = ()
    """Of each output, if the run is a reference."""


class VerifyRequest(Request):
    """A test of hardware, which is never cached or shared."""

    step = Step.VERIFY
    answer_type = Verified
    rank = 0
    runs_a_module = True
    cacheable = False

    position: str
    """Of its result, so that two equal cases both run."""
    execution: Execution
    tolerance: Tolerance
    conversions: dict[str, str]
    """The element types that the compiler replaced, which set the default tolerances."""
    keep_outputs: bool
    is_reference: bool = False
    """Its outputs are to be expected of another target."""

    def own_inputs(self) -> set[Digest]:
        return self.execution.inputs()
