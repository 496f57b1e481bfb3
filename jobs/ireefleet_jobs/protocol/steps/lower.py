"""The step `lower`: the compiler's input phase, done once for several targets."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import CompilerRequest
from ireefleet_jobs.results.report import CompileCost


class Lowered(Answer):
    digest: Digest = ""
    cost: CompileCost | None = None


class LowerRequest(CompilerRequest):
    step = Step.LOWER
    answer_type = Lowered
    rank = 3
