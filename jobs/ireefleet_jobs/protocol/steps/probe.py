"""The step `probe`: ask a compiler which architectures it knows."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import KnownArch
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request


class Probed(Answer):
    known: KnownArch | None = None


class ProbeRequest(Request):
    """Find the first of these architectures that the compiler knows."""

    step = Step.PROBE
    answer_type = Probed
    rank = 2

    kind: str
    candidates: tuple[str, ...]
