"""Commands that say whom a server tells about what happens."""

import sys
import time
from typing import Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.options import Json, Labels, labels_of, open_fleet, with_fleet_options
from ireefleet_jobs.base.errors import UnavailableError

webhooks = typer.Typer(help="Have a server tell others what happens.", no_args_is_help=True)

_PATIENCE = 20.0
_NEEDS_A_SERVER = "Only a server delivers messages, so they wait until `ireefleet serve` runs here."


@webhooks.command("add")
@with_fleet_options
def add(
    name: Annotated[str, typer.Argument(help="What to call it.")],
    url: Annotated[str, typer.Argument(help="Where the server posts its messages.")],
    event: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="job.finished, job.new_failure or device.quarantined. Repeatable. Default: all.",
        ),
    ] = None,
    label: Labels = None,
    format: Annotated[str, typer.Option(metavar="json|slack", help="The messages' form.")] = "json",
) -> None:
    """Register an address, and print the secret that signs its messages. It is shown only now."""
    with open_fleet() as fleet:
        print(
            fleet.add_webhook(name, url, events=event or (), labels=labels_of(label), format=format)
        )
        if not fleet.is_remote:
            say(_NEEDS_A_SERVER, sys.stderr)


@webhooks.command("list")
@with_fleet_options
def list_webhooks(json: Json = None) -> None:
    """List the webhooks, and how their deliveries go."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_webhooks

    with open_fleet() as fleet:
        found = fleet.webhooks()
    emit(render_webhooks(found), found, json)


@webhooks.command("test")
@with_fleet_options
def send_test(name: Annotated[str, typer.Argument(help="The webhook.")]) -> None:
    """Send a test message, and say whether the receiver took it."""
    with open_fleet() as fleet:
        earlier = {each.name: each.last_try_at for each in fleet.webhooks()}
        fleet.test_webhook(name)
        deadline = time.monotonic() + _PATIENCE
        while time.monotonic() < deadline:
            time.sleep(0.2)
            for each in fleet.webhooks():
                if each.name == name and each.last_try_at != earlier.get(name):
                    again = " It will be tried again." * bool(each.waiting)
                    say(each.last_error + again if each.last_error else "Delivered.")
                    raise typer.Exit(bool(each.last_error))
        why = "See `ireefleet webhook list`." if fleet.is_remote else _NEEDS_A_SERVER
    raise UnavailableError(f"The message has not been tried yet. {why}")


@webhooks.command("remove")
@with_fleet_options
def remove(name: Annotated[str, typer.Argument(help="The name that it was added under.")]) -> None:
    """Forget a webhook, with the messages that wait for it."""
    with open_fleet() as fleet:
        fleet.remove_webhook(name)
