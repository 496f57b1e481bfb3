"""Commands about the hardware and the installation."""

from typing import Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.bundling import bundle
from ireefleet.cli.options import (
    Allow,
    ConfineMode,
    Json,
    RayPorts,
    RayTokenFile,
    move_secrets_off_the_command_line,
    open_fleet,
    settings_with,
    with_fleet_options,
)

devices = typer.Typer(invoke_without_command=True)
Devices = Annotated[
    list[str], typer.Argument(metavar="DEVICE...", help="Ids, NODE/KIND, or whole nodes.")
]


@devices.callback()
@with_fleet_options
def list_devices(context: typer.Context, json: Json = None) -> None:
    """List the fleet's devices with their health; or drain, restore or check them."""
    if context.invoked_subcommand:
        return
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_devices

    with open_fleet() as fleet:
        found, nodes = fleet.devices(), fleet.nodes()
    emit(render_devices(found, nodes), found, json)


@devices.command()
@with_fleet_options
def drain(names: Devices) -> None:
    """Give them no more work. What is running ends by itself."""
    with open_fleet() as fleet:
        say("Drained " + ", ".join(fleet.drain(*names)))


@devices.command()
@with_fleet_options
def restore(names: Devices) -> None:
    """End a drain or a quarantine. Each is checked before it takes work."""
    with open_fleet() as fleet:
        say("Restored " + ", ".join(fleet.restore(*names)))


@devices.command()
@with_fleet_options
def check(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DEVICE]...", help="Ids, NODE/KIND, or whole nodes."),
    ] = None,
    json: Json = None,
) -> None:
    """Run the known-good suite on all the devices, or on these."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_devices

    with open_fleet() as fleet:
        found = fleet.check(*names or ())
    emit(render_devices(found), found, json)
    raise typer.Exit(not found or any(each.health not in ("healthy", "drained") for each in found))


devices.command()(with_fleet_options(bundle))


def node(
    head: Annotated[bool, typer.Option("--head", help="Start a cluster.")] = False,
    join: Annotated[str | None, typer.Option(metavar="HOST[:PORT]", help="Join a head.")] = None,
    name: Annotated[
        str | None, typer.Option(help="The node's name. Default: the host's name.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=VALUE", help="A label that targets can ask for with `on`. Repeatable."
        ),
    ] = None,
    slots: Annotated[
        str | None,
        typer.Option(
            metavar="N|SHARE",
            help="Tasks at once, such as 8 or 50%. Default: the cores; on a head, none.",
        ),
    ] = None,
    host: Annotated[
        str | None, typer.Option(metavar="IP", help="This machine's address in the cluster.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The port that a head listens on [6379].")
    ] = None,
    ports: RayPorts = None,
    ray_token_file: RayTokenFile = None,
    confine: ConfineMode = None,
    allow: Allow = None,
) -> None:
    """Keep this machine in a cluster until stopped. It rejoins after a fault."""
    move_secrets_off_the_command_line()
    from ireefleet.executors.ray.node import keep_node
    from ireefleet_jobs.base.errors import RequestError

    if head == bool(join) or (join and port):
        raise RequestError("Give either --head, with --port if you like, or --join HOST:PORT.")
    keep_node(
        settings_with(confine, allow),
        join=join,
        host=host,
        port=port,
        name=name,
        labels=label or (),
        slots=slots,
        ports=ports,
        token_file=ray_token_file,
    )


def doctor(json: Json = None) -> None:
    """Check this machine, and say what it lacks and how to get it."""
    from ireefleet.base.settings import Settings
    from ireefleet.cli.output import emit
    from ireefleet.doctor import examine
    from ireefleet.reports.tables import table

    findings = list(examine(Settings.resolve()))
    rows = [(each.subject, each.status, each.detail) for each in findings]
    emit([table(("CHECK", "STATUS", "DETAIL"), rows)], findings, json)
    raise typer.Exit(any(each.status == "broken" for each in findings))
