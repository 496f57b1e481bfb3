"""The interface of a workflow: a job that is not simply programs on targets."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ireefleet_jobs.base.errors import SpecError
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.results.report import Conclusion


class Workflow(Value):
    """Its fields are stored with its job, and are all that `run` may go by."""

    name: str
    priority: int
    budget: float | None = None
    """Seconds from its start, after which the scheduler ends it with what it has found."""

    @classmethod
    def prepare(cls, settings: Mapping[str, Any], resolver: Resolver) -> Self:
        """From a submission. It refuses whatever can be refused without running anything."""
        raise SpecError("it takes no programs. Use its own route.", ("workflow", "kind"))

    @abstractmethod
    def run(self) -> Flow[None]:
        """It yields a `Conclusion` whenever it knows more, and last one with an exit status."""

    def files(self) -> set[Digest]:
        """What it needs kept, beside the submission's own files."""
        return set()

    def when_out_of_time(self, last: Conclusion) -> Conclusion:
        """The final conclusion, from the last one before its budget ended."""
        return last.replace(exit_status=1)
