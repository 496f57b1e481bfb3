"""The flows of one job that wait for a node or a device, and for how long they have waited."""

from collections.abc import Collection, Iterator, Mapping
from typing import Generic, TypeVar

from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import Needs, Node, Site
from ireefleet_jobs.planning.flow import FindSites, FoundSites
from ireefleet_jobs.planning.matching import (
    sites_for,
    unplaceable,
    waits_for_a_drain,
    why_work_waits,
)

W = TypeVar("W")


class SiteSearches(Generic[W]):
    def __init__(self, findings: Mapping[str, list[Site]]) -> None:
        self._findings = dict(findings)
        self._new_findings: dict[str, list[Site]] = {}
        self._waiting: dict[FindSites, list[W]] = {}
        self._since: dict[FindSites, float] = {}

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, search: FindSites, waiter: W) -> None:
        self._waiting.setdefault(search, []).append(waiter)

    @property
    def sought(self) -> dict[Needs, int]:
        """What the job is searching for, and how many of its flows wait on each."""
        return {search.needs: len(waiting) for search, waiting in self._waiting.items()}

    def lack(self, nodes: Collection[Node]) -> str:
        """What the job is searching for in vain, if anything."""
        unmet = (needs for needs in self.sought if not sites_for(needs, nodes))
        return next((why_work_waits(needs, nodes) for needs in unmet), "")

    def answers(
        self, nodes: Collection[Node], now: float, *, may_give_up: bool
    ) -> Iterator[tuple[W, FoundSites]]:
        """The clock of a search stops only when it finds something. So a job waits out its timeout
        once, and not again for each of its flows that starts later."""
        for search in list(self._waiting):
            if sites := self._sites_for(search, nodes):
                self._since.pop(search, None)
                found = FoundSites(sites)
            elif search.timeout and waits_for_a_drain(search.needs, nodes):
                self._since.pop(search, None)
                continue
            elif now - self._since.setdefault(search, now) >= search.timeout and may_give_up:
                found = FoundSites([], unplaceable(search.needs, nodes))
            else:
                continue
            yield from ((waiter, found) for waiter in self._waiting.pop(search))

    def take_new_findings(self) -> dict[str, list[Site]]:
        """To be given to any later plan of this job."""
        new, self._new_findings = self._new_findings, {}
        return new

    def _sites_for(self, search: FindSites, nodes: Collection[Node]) -> list[Site]:
        if not search.once:
            return sites_for(search.needs, nodes)
        key = digest_of(search.needs.model_dump_json().encode())
        if key not in self._findings and (sites := sites_for(search.needs, nodes)):
            self._findings[key] = self._new_findings[key] = sites
        return self._findings.get(key, [])
