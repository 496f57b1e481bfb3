"""The flows of one job that wait for each other."""

from typing import Generic, TypeVar

from ireefleet_jobs.planning.flow import Barrier

W = TypeVar("W")


class Barriers(Generic[W]):
    """`leave` and `wait` give the flows that may now go on, each with its answer."""

    def __init__(self, flows_in_groups: list[int]) -> None:
        self._members = flows_in_groups
        """For each group, its flows that have not ended, whether or not they have started."""
        self._waiting: dict[int, list[tuple[W, Barrier]]] = {}

    def join(self, group: int, count: int) -> None:
        self._members[group] += count

    def leave(self, group: int) -> list[tuple[W, list[object]]]:
        self._members[group] -= 1
        return self._release(group)

    def wait(self, group: int, waiter: W, barrier: Barrier) -> list[tuple[W, list[object]]]:
        self._waiting.setdefault(group, []).append((waiter, barrier))
        return self._release(group)

    def _release(self, group: int) -> list[tuple[W, list[object]]]:
        if len(self._waiting.get(group, ())) < max(1, self._members[group]):
            return []
        waiting = self._waiting.pop(group)
        earliest = min(barrier.stage for _, barrier in waiting)
        contributions: dict[object, list[object]] = {}
        released = []
        for waiter, barrier in waiting:
            if barrier.stage is earliest:
                (shared := contributions.setdefault(barrier.place, [])).append(barrier.contribution)
                released.append((waiter, shared))
            else:
                self._waiting.setdefault(group, []).append((waiter, barrier))
        return released
