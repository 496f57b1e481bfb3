"""Keeps a scheduler process going, and leaves nothing of it behind."""

import json
import os
import secrets
import threading
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress

from ireefleet.base.processes import AgentProcess, HeadStart, SupervisedProcess
from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet_jobs.base.confinement import ConfinementMode
from ireefleet_jobs.base.errors import SchedulerError, UnavailableError
from ireefleet_workers.base.privacy import make_private_file

AGAIN = 75
"""The exit status of a scheduler that lost its lease, and may simply be started again."""
_MOST_FAILURES = 3
_FORGIVEN_AFTER = 30.0


class SchedulerSupervisor:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        *,
        for_server: bool,
        ray: str | None = None,
        ray_ports: range | None = None,
        keys: Sequence[str] = (),
        head_start: HeadStart | None = None,
    ) -> None:
        """`ray` is the address of a cluster to use, in place of a private Ray. `keys` are files
        outside the home that children must not read."""
        self._for_server, self._store = for_server, store
        self._given = {
            "home": str(settings.home),
            "db": settings.db,
            "for_server": for_server,
            "executor": settings.executor or ("ray" if for_server else "local"),
            "ray": ray,
            "ports": ray_ports and (ray_ports.start, ray_ports.stop),
            "confine": settings.confine
            or (ConfinementMode.DEFAULT if for_server else ConfinementMode.OFF),
            "grants": str(settings.grants),
            "keys": keys,
            "attach": str(settings.attach or ""),
        }
        self._head_start = head_start
        self._log = settings.scheduler_log
        self._lock = threading.Lock()
        self._process: SupervisedProcess | None = None
        self._early_agent: AgentProcess | None = None
        self._holder, self._started_at, self._failures = "", 0.0, 0

    def ensure_running(self) -> None:
        with self._lock:
            if self._process and self._process.status is None:
                return
            if self._process:
                lasted = time.monotonic() - self._started_at > _FORGIVEN_AFTER
                is_fault = self._process.status not in (0, AGAIN)
                self._failures = (0 if lasted else self._failures) + is_fault
                self._end()
            if self._failures >= _MOST_FAILURES:
                self._failures = 0
                raise SchedulerError(self._explain_failures())
            self._holder = secrets.token_hex(8)
            self._started_at = time.monotonic()
            try:
                self._process = self._start()
            except (UnavailableError, OSError) as error:
                raise SchedulerError(f"The scheduler cannot start. {error}") from None

    def stop(self) -> None:
        with self._lock:
            self._end()

    def _start(self) -> SupervisedProcess:
        given = self._given | {"holder": self._holder}
        # Ray would hand a forked driver's module path on to its workers.
        may_fork = self._head_start is not None and given["executor"] == "local"
        if may_fork:
            self._store.close()  # A connection must not cross a fork. The next use opens another.
        self._early_agent = agent = self._head_start.take_agent() if self._head_start else None
        handover, fds = (agent.handover(), agent.fds) if agent else ({}, [])
        try:
            if not self._for_server:
                make_private_file(self._log)
            with nullcontext() if self._for_server else self._log.open("ab") as log:
                return SupervisedProcess(
                    "ireefleet.scheduler", given, log, handover, may_fork=may_fork, passed_fds=fds
                )
        finally:
            for fd in fds:  # The agent is to see their end when the scheduler dies.
                os.close(fd)

    def _end(self) -> None:
        process = self._process
        self._process = None
        if process:
            try:
                process.end()
            finally:
                if self._early_agent:
                    self._early_agent.kill()
                with suppress(UnavailableError):  # Then the lease runs out by itself.
                    self._store.leases.release(self._holder)

    def _explain_failures(self) -> str:
        if self._for_server:
            return "The scheduler keeps stopping. The lines before this one say why."
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        with suppress(ValueError, KeyError, TypeError):
            last = json.loads(last)["message"]
        return f"The scheduler keeps stopping: {last}\nSee {self._log}, and run `ireefleet doctor`."
