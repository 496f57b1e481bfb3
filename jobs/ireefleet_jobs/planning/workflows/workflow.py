"""The interface of a workflow: a job that is not simply programs on targets."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.resolve.resolver import Resolver


class Workflow(Value):
    """Its fields are stored with its job, and are all that `run` may go by."""

    name: str
    priority: int

    @classmethod
    @abstractmethod
    def prepare(cls, settings: Mapping[str, Any], resolver: Resolver) -> Self:
        """At submission. It refuses whatever can be refused without running anything."""

    @abstractmethod
    def run(self) -> Flow[None]:
        """It yields a `Conclusion` whenever it knows more, and last one with an exit status."""

    def files(self) -> set[Digest]:
        """What it needs kept, beside the submission's own files."""
        return set()
