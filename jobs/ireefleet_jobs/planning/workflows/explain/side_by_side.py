"""Ending a search early, also from one of several flows that run side by side."""

from collections.abc import Sequence
from typing import TypeVar

from ireefleet_jobs.planning.flow import Flow, Gather

T = TypeVar("T")


class SearchEndedError(Exception):
    """The search for one result's culprit can go no further. Its text says why, to the user."""


def side_by_side(flows: Sequence[Flow[T]]) -> Flow[list[T]]:
    """As `Gather`, in which an exception would end the whole job."""

    def caught(flow: Flow[T]) -> Flow[T | SearchEndedError]:
        try:
            return (yield from flow)
        except SearchEndedError as error:
            return error

    answers: list[T] = yield Gather([caught(flow) for flow in flows])
    for answer in answers:
        if isinstance(answer, SearchEndedError):
            raise answer
    return answers
