"""What every answer has, whatever its step."""

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.resolve.job import Files


class Answer(Value):
    """The other fields of an answer keep their defaults when it has a failure."""

    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    files: Files = {}
    """Artifacts worth fetching, such as intermediate IR. A failure may have them too."""
    is_flaky: bool = False
    """It failed in a process that had run other work, and then passed in a fresh one."""
    is_emulated: bool = False
    """Its device was an emulator."""
    read_outside: bool = False
    """A user's code read something that is not in the request, so the answer is never cached."""
