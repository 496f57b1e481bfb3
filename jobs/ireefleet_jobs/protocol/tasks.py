"""A task as a job asks for it and hears of it, and the key that makes equal work one."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import JobLimits


def key_of(request: Request, scope: str = "") -> str:
    """The task's key. Tasks are equal only within a scope: one job, or one build of ireefleet."""
    text = f"{scope}\n{request.step}\n{request.model_dump_json()}"
    return digest_of(text.encode()).removeprefix("sha256:")


@dataclass(frozen=True)
class TaskSpec:
    """A task as a job asks for it."""

    request: Request
    needs: Needs
    limits: JobLimits
    label: str
    memory: int = 256 << 20
    """A guess at what it will use, to keep a node from starting more than it can hold."""
    device_memory: int = 0
    """The least that it will use on a GPU."""
    instead: Needs | None = None
    """Give up at once when nothing meets `needs` but something meets these."""
    priority: int = 0
    ignores_cache: bool = False
    """It runs although an answer may be cached, and its own answer replaces that one."""


A = TypeVar("A", bound=Answer, covariant=True)


@dataclass(frozen=True)
class FinishedTask(Generic[A]):
    """A finished task, as a job hears of it."""

    task_id: int
    answer: A
    node: str | None = None
    device_id: str | None = None
