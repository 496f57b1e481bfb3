"""The step `install`: fetch a toolchain that no node has as its own."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request


class InstallRequest(Request):
    """Find out, once for a job, whether its toolchain can be had. Other nodes follow by need."""

    step = Step.INSTALL
    answer_type = Answer
    rank = 4
    cacheable = False
