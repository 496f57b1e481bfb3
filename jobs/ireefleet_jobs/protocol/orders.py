"""One attempt on its way to a node, and back."""

from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import JobLimits


class Order(Value):
    """One attempt, as a node receives it."""

    id: str
    request: Request
    limits: JobLimits
    device_id: str | None = None
    fresh: bool = False
    """Use a child that has run nothing else."""
    frees_memory: bool = False
    """First end the idle children that hold memory on its GPU, or with no GPU, on the node."""
    alone: str = ""
    """As in `Needs`."""
    job: str = ""
    submitter: str = ""
    """Whose it is. A runner serves one job, and a driver's cache one submitter."""


class Reply(Value):
    """What a node has to say about one attempt."""

    answer: Answer
    command: str = ""
    log: str = ""
    artifacts: dict[Digest, int] = {}
    """Those that the attempt made, with their sizes."""
    span: tuple[float, float] | None = None
    """When the node began and ended it."""
