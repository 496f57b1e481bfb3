"""The part of the Python interface that runs a fleet: devices, space, tokens and webhooks."""

import time
from collections.abc import Mapping, Sequence
from datetime import timedelta

from ireefleet.client.connection import FleetConnection
from ireefleet_jobs.base.errors import WaitTimeoutError
from ireefleet_jobs.devices.health import DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.results.administration import Collected, StatedRetention, User
from ireefleet_jobs.results.webhooks import Webhook, WebhookSpec


class FleetAdministration(FleetConnection):
    def nodes(self) -> list[Node]:
        """The nodes that are up, with their devices."""
        return self._transport.nodes()

    def devices(self) -> list[DeviceStatus]:
        """Every device that the fleet has seen, with its health and history."""
        return self._transport.devices()

    def drain(self, *devices: str) -> list[str]:
        """Give no more work to these devices, or to all of these nodes. Gives their ids."""
        return self._transport.tend_devices("drain", devices)

    def restore(self, *devices: str) -> list[str]:
        """End a drain or a quarantine. Each device is checked before it takes work."""
        return self._transport.tend_devices("restore", devices)

    def check(self, *devices: str, timeout: float = 300) -> list[DeviceStatus]:
        """Run the known-good suite on these devices, or on all, and give their health after it."""
        ids, deadline = self._transport.tend_devices("check", devices), time.monotonic() + timeout
        while True:
            self._transport.keep_running()
            found = [each for each in self.devices() if each.id in ids]
            if not (pending := [each.id for each in found if each.is_up and each.is_check_pending]):
                return found
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"{pending[0]} is not checked yet. See `ireefleet devices`.")
            time.sleep(0.25)

    def gc(
        self,
        older_than: float | str | timedelta | None = None,
        max_size: int | str | None = None,
        *,
        logs_older_than: float | str | timedelta | None = None,
        results_older_than: float | str | timedelta | None = None,
        dry_run: bool = False,
    ) -> Collected:
        """Remove artifacts, by age or down to a size.

        `logs_older_than` removes the tasks and attempts of the jobs that ended that long ago, and
        `results_older_than` the jobs themselves. Each age and size but 0 needs a unit, as in
        `"30d"` and `"50GiB"`. Open jobs, held jobs, pinned jobs and baselines stay whole.
        """
        stated = {"older_than": older_than, "max_size": max_size, "dry_run": dry_run}
        stated |= {"logs_older_than": logs_older_than, "results_older_than": results_older_than}
        return self._transport.collect_garbage(StatedRetention.of(stated))

    def create_token(
        self,
        name: str,
        role: str = "submit",
        *,
        max_priority: int | None = None,
        speaks_for: str | Sequence[str] = (),
    ) -> str:
        """A new token. Only its hash is kept, so this is the one time that it can be seen.

        On the branches of `speaks_for`, its jobs are everybody's baselines.
        """
        stated = {"name": name, "role": role, "max_priority": max_priority}
        return self._transport.create_token(User.of(stated | {"speaks_for": speaks_for}))

    def revoke_token(self, name: str) -> None:
        """Stop accepting a token, and end its sessions."""
        self._transport.revoke_token(name)

    def tokens(self) -> list[User]:
        """The name and the role of each token."""
        return self._transport.users()

    def add_webhook(
        self,
        name: str,
        url: str,
        *,
        events: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        format: str = "json",
    ) -> str:
        """Have a server post these events, by default all, for the jobs that have these labels.

        Gives the secret that signs its messages, which is shown this once.
        """
        stated = {"name": name, "url": url, "events": events, "labels": labels or {}}
        return self._transport.add_webhook(WebhookSpec.of(stated | {"format": format}))

    def remove_webhook(self, name: str) -> None:
        """Forget a webhook, with the messages that wait for it."""
        self._transport.remove_webhook(name)

    def test_webhook(self, name: str) -> None:
        """Queue a message for it. `webhooks` tells how its delivery went."""
        self._transport.test_webhook(name)

    def webhooks(self) -> list[Webhook]:
        """The registered webhooks, with how their deliveries go."""
        return self._transport.webhooks()
