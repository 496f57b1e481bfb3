"""Flows: a job's steps as straight-line generators that pause on what they need to know.

A flow does no I/O and reads no clock, so running it again on the same answers repeats it. That
is how a new scheduler resumes a job: there is no planning state to store.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ireefleet_jobs.devices import Needs, Site
from ireefleet_jobs.report import Result
from ireefleet_jobs.tasks import TaskSpec


@dataclass(frozen=True)
class Find:
    """Wait up to `timeout` for sites that meet the needs. Answered with `Found`."""

    needs: Needs
    timeout: float


@dataclass(frozen=True)
class Found:
    sites: list[Site]
    lack: str = ""


@dataclass(frozen=True)
class Fork:
    """Start flows that go on by themselves."""

    flows: Iterable["Flow[None]"]


@dataclass(frozen=True)
class Verdict:
    """A result, with its place in the report and the tasks that led to it."""

    position: str
    result: Result
    task_ids: tuple[int, ...] = ()


T = TypeVar("T")
Flow = Generator[TaskSpec | Find | Fork | Verdict, Any, T]
"""Yielding a `TaskSpec` asks for that task, and is answered with its `Done`."""
