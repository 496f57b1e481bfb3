"""The step `compile`: make a module."""

from pydantic import Field

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices.inventory import CodeTarget
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import CompilerRequest
from ireefleet_jobs.protocol.steps.lower import Lowered
from ireefleet_jobs.results.report import CompileCost
from ireefleet_jobs.tensors.signatures import Function


class Compiled(Answer):
    digest: Digest = ""
    functions: tuple[Function, ...] = ()
    code: tuple[CodeTarget, ...] = ()
    cost: CompileCost | None = None


class CompileRequest(CompilerRequest):
    step = Step.COMPILE
    answer_type = Compiled
    rank = 2

    functions: tuple[Function, ...]
    """As the source declares them, for the modules that do not record their own signatures."""
    route: str
    keep_phases: bool
    lowered: Lowered | None = Field(default=None, exclude=True)
    """The source after the input phase. It saves time and changes nothing, so no key has it."""

    def own_inputs(self) -> set[Digest]:
        return super().own_inputs() | ({self.lowered.digest} if self.lowered else set())
