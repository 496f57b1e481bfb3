"""A store on this machine, with a scheduler of our own for as long as we need one."""

import getpass
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ireefleet.base.settings import Settings
from ireefleet.client.transports import chunks_of
from ireefleet.scheduler.supervisor import SchedulerSupervisor
from ireefleet.service.service import FleetService
from ireefleet.store import Store
from ireefleet.store.database import in_batches, pinned_url
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.results.administration import Role, User

_AGENT_PATIENCE = 60.0


class EmbeddedTransport(FleetService):
    """Whoever can open the store can do anything to it, so the user is an admin."""

    def __init__(self, settings: Settings) -> None:
        settings = replace(settings, db=pinned_url(settings))
        user = User(name=_user_name(), role=Role.ADMIN)
        super().__init__(Store.open(settings), settings, user, is_embedded=True)
        self._supervisor = SchedulerSupervisor(settings, self.store, for_server=False)
        self._ours: set[str] = set()
        self._probed: Node | None = None
        self._has_attached_devices = settings.attach is not None

    def upload(self, files: Mapping[Digest, Path]) -> None:
        for batch in in_batches(files.items()):
            self.receive({digest: chunks_of(path) for digest, path in batch})

    def nodes(self) -> list[Node]:
        from ireefleet_workers.machine.probe import probe_this_machine

        if live := super().nodes():
            return live
        deadline = time.monotonic() + _AGENT_PATIENCE
        while self._has_attached_devices and time.monotonic() < deadline:  # Only an agent has them.
            self._supervisor.ensure_running()
            if live := super().nodes():
                return live
            time.sleep(0.1)
        if self._probed is None:
            self._probed = probe_this_machine()
            self.store.devices.register(self._probed)
        return [self._probed]

    def keep_running(self, own_job: str | None = None) -> None:
        if own_job:
            self._ours.add(own_job)
        self._supervisor.ensure_running()

    def close(self) -> None:
        try:
            with suppress(UnavailableError):
                for job_id in self._ours:
                    self.store.jobs.cancel(job_id)
        finally:
            self._supervisor.stop()
            self.store.close()


def _user_name() -> str:
    with suppress(OSError, KeyError):  # Containers run under ids that have no name.
        return getpass.getuser()
    return str(os.getuid())
