"""The step `reproduce`: call a compiler that crashed again, for MLIR's own reproducer."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import CompilerRequest


class ReproduceRequest(CompilerRequest):
    step = Step.REPRODUCE
    answer_type = Answer
    rank = 1
