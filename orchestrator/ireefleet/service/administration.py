"""Running a fleet: its devices, toolchains, space, tokens and webhooks."""

from collections.abc import Sequence
from datetime import UTC, datetime

from ireefleet.service.access import Access
from ireefleet.store import garbage
from ireefleet.store.tokens import new_secret
from ireefleet_jobs.base.errors import (
    NotFoundError,
    RequestError,
)
from ireefleet_jobs.devices.health import DeviceAction, DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.results.administration import (
    Collected,
    Retention,
    Role,
    User,
)
from ireefleet_jobs.results.webhooks import Webhook, WebhookSpec


class AdministrationService(Access):
    def nodes(self) -> list[Node]:
        return self.store.devices.live_nodes()

    def devices(self) -> list[DeviceStatus]:
        return self.store.devices.statuses(self.nodes())

    def tend_devices(self, action: DeviceAction, references: Sequence[str]) -> list[str]:
        """Gives the devices' ids. A check with none named is of all that are up."""
        self._require(Role.ADMIN)
        up, devices = [each.id for each in self.devices() if each.is_up], self.store.devices
        ids = devices.find(references) if references or action != "check" else up
        acts = {"drain": devices.drain, "restore": devices.restore, "check": devices.request_check}
        acts[action](ids, self.user.name)
        return ids

    def toolchains(self) -> list[RegisteredToolchain]:
        return self.store.toolchains.all()

    def releases(self) -> list[str]:
        from ireefleet_workers.attempts.toolchains import published_releases

        return published_releases()

    def add_toolchain(self, toolchain: Toolchain) -> None:
        from ireefleet.submission.wheels import check_toolchain

        self._own_toolchain(toolchain.name)
        if toolchain.build:  # Its programs run on boards too, where nothing confines them.
            self._require(Role.ADMIN)
        check_toolchain(toolchain, self.store.artifacts.open)
        added = RegisteredToolchain(
            **dict(toolchain), added_by=self.user.name, added_at=datetime.now(UTC)
        )
        self.store.toolchains.put(added)

    def remove_toolchain(self, name: str) -> None:
        if not self._own_toolchain(name):
            raise NotFoundError(f"There is no toolchain {name!r}. See `ireefleet toolchain list`.")
        self.store.toolchains.remove(name)

    def collect_garbage(self, retention: Retention) -> Collected:
        self._require(Role.ADMIN)
        if not retention.with_units():
            raise RequestError(
                "Say what to remove: --older-than 30d, --max-size 50GiB, --logs-older-than 90d, "
                "--results-older-than 2y, or several of them."
            )
        tally, removed = garbage.collect(self.store, retention)
        for digest in removed:  # The copies that this machine keeps as a node.
            (self.settings.node_folder / "blobs" / digest.removeprefix("sha256:")).unlink(
                missing_ok=True
            )
        return tally

    def create_token(self, user: User) -> str:
        self._require(Role.ADMIN)
        self.store.tokens.add(user, secret := new_secret())
        return secret

    def revoke_token(self, name: str) -> None:
        self._require(Role.ADMIN)
        self.store.tokens.revoke(name)

    def users(self) -> list[User]:
        self._require(Role.ADMIN)
        return self.store.tokens.users()

    def webhooks(self) -> list[Webhook]:
        self._require(Role.ADMIN)
        return self.store.webhooks.all()

    def add_webhook(self, spec: WebhookSpec) -> str:
        self._require(Role.ADMIN)
        return self.store.webhooks.add(spec)

    def remove_webhook(self, name: str) -> None:
        self._require(Role.ADMIN)
        self.store.webhooks.remove(name)

    def test_webhook(self, name: str) -> None:
        self._require(Role.ADMIN)
        self.store.webhooks.queue_test(name)

    def _own_toolchain(self, name: str) -> bool:
        """Whether it exists."""
        self._require(Role.SUBMIT)
        if found := next((each for each in self.toolchains() if each.name == name), None):
            self._require_owner(f"Toolchain {name}", found.added_by)
        return bool(found)
