"""Running the fleet: devices, toolchains, space, tokens and webhooks."""

from fastapi import APIRouter

from ireefleet.server.api.common import Caller
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.devices.health import DeviceAction, DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.results.administration import (
    Collected,
    StatedRetention,
    User,
)
from ireefleet_jobs.results.webhooks import Webhook, WebhookSpec

router = APIRouter()


class NewToken(Value):
    token: str


class NewWebhook(Value):
    secret: str


@router.get("/nodes")
def list_nodes(service: Caller) -> list[Node]:
    """The nodes that are up, with their devices."""
    return service.nodes()


@router.get("/devices")
def list_devices(service: Caller) -> list[DeviceStatus]:
    """Every device that the fleet has seen, with its health and history."""
    return service.devices()


@router.post("/devices/{action}")
def tend_devices(action: DeviceAction, references: list[str], service: Caller) -> list[str]:
    """Drain, restore or check devices, named by id or by node. Gives their ids. Admins only."""
    return service.tend_devices(action, references)


@router.get("/releases")
def list_releases(service: Caller) -> list[str]:
    """The releases of IREE that the server's package index has, oldest first."""
    return service.releases()


@router.get("/toolchains")
def list_toolchains(service: Caller) -> list[RegisteredToolchain]:
    """Those that users have registered."""
    return service.toolchains()


@router.post("/toolchains", status_code=204)
def add_toolchain(toolchain: Toolchain, service: Caller) -> None:
    """Register uploaded files under a name, or replace a name of yours. A build needs an admin."""
    service.add_toolchain(toolchain)


@router.delete("/toolchains", status_code=204)
def remove_toolchain(name: str, service: Caller) -> None:
    """One of yours; an admin may remove any."""
    service.remove_toolchain(name)


@router.post("/gc")
def collect_garbage(retention: StatedRetention, service: Caller) -> Collected:
    """Remove old artifacts, logs and jobs. Ages and sizes need units. Admins only."""
    return service.collect_garbage(retention)


@router.get("/tokens")
def list_tokens(service: Caller) -> list[User]:
    """Who has a token. Admins only."""
    return service.users()


@router.post("/tokens", status_code=201)
def create_token(user: User, service: Caller) -> NewToken:
    """Make a token, which is shown this once. Admins only."""
    return NewToken(token=service.create_token(user))


@router.delete("/tokens", status_code=204)
def revoke_token(name: str, service: Caller) -> None:
    """Admins only."""
    service.revoke_token(name)


@router.get("/webhooks")
def list_webhooks(service: Caller) -> list[Webhook]:
    """With how their deliveries go. Admins only."""
    return service.webhooks()


@router.post("/webhooks", status_code=201)
def add_webhook(spec: WebhookSpec, service: Caller) -> NewWebhook:
    """Register one. The secret that signs its messages is shown this once. Admins only."""
    return NewWebhook(secret=service.add_webhook(spec))


@router.delete("/webhooks", status_code=204)
def remove_webhook(name: str, service: Caller) -> None:
    """With the messages that wait for it. Admins only."""
    service.remove_webhook(name)


@router.post("/webhooks/test", status_code=204)
def send_test_message(name: str, service: Caller) -> None:
    """Queue a message that says nothing but that it is a test. Admins only."""
    service.test_webhook(name)
