"""A store on this machine, with a scheduler of our own for as long as we need one."""

import getpass
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ireefleet.base.processes import HeadStart
from ireefleet.base.settings import Settings
from ireefleet.client.connection import chunks_of
from ireefleet.scheduler.supervisor import SchedulerSupervisor
from ireefleet.service.service import FleetService
from ireefleet.store import Store
from ireefleet.store.database import in_batches, pinned_url
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.results.administration import Role, User

_AGENT_PATIENCE = 60.0


class EmbeddedTransport:
    """Does the operations in this process, and starts a scheduler when one is needed.

    Whoever can open the store can do anything to it, so the user is an admin.
    """

    is_embedded = True

    def __init__(self, settings: Settings, head_start: HeadStart | None = None) -> None:
        settings = replace(settings, db=pinned_url(settings))
        self.store = Store.open(settings)
        user = User(name=_user_name(), role=Role.ADMIN)
        self.api = FleetService(self.store, settings, user, True, self._this_machine)
        self._supervisor = SchedulerSupervisor(
            settings, self.store, for_server=False, head_start=head_start
        )
        self._own_jobs: set[str] = set()
        self._probed: Node | None = None
        self._has_attached_devices = settings.attach is not None

    def upload(self, files: Mapping[Digest, Path]) -> None:
        for batch in in_batches(files.items()):
            self.api.receive({digest: chunks_of(path) for digest, path in batch})

    def chunks(self, digest: Digest) -> Iterator[bytes]:
        return self.api.chunks(digest)

    def ensure_scheduler(self, own_job: str | None = None) -> None:
        if own_job:
            self._own_jobs.add(own_job)
        self._supervisor.ensure_running()

    def close(self) -> None:
        try:
            with suppress(UnavailableError):
                for job_id in self._own_jobs:
                    self.store.jobs.cancel(job_id)
        finally:
            self._supervisor.stop()
            self.store.close()

    def _this_machine(self) -> list[Node]:
        from ireefleet_workers.machine.probe import probe_this_machine

        deadline = time.monotonic() + _AGENT_PATIENCE
        while self._has_attached_devices and time.monotonic() < deadline:  # Only an agent has them.
            self._supervisor.ensure_running()
            if live := self.store.devices.live_nodes():
                return live
            time.sleep(0.1)
        if self._probed is None:
            self._probed = probe_this_machine()
            self.store.devices.register(self._probed)
        return [self._probed]


def _user_name() -> str:
    with suppress(OSError, KeyError):  # Containers run under ids that have no name.
        return getpass.getuser()
    return str(os.getuid())
