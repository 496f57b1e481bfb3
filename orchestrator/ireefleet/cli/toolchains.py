"""Commands about toolchains."""

from pathlib import Path
from typing import Annotated

import typer

from ireefleet.base.terminal import say
from ireefleet.cli.options import Json, open_fleet, with_fleet_options

toolchain = typer.Typer(
    help="List IREE's releases, and register your own builds.", no_args_is_help=True
)


@toolchain.command("list")
@with_fleet_options
def list_toolchains(json: Json = None) -> None:
    """List the nodes' own toolchains, and the registered ones."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_toolchains

    with open_fleet() as fleet:
        software = {name for node in fleet.nodes() for name in node.software}
        registered = fleet.toolchains()
    own = sorted(name.removeprefix("iree ") for name in software if name.startswith("iree "))
    emit(render_toolchains(own, registered), {"installed": own, "registered": registered}, json)


@toolchain.command()
@with_fleet_options
def releases(json: Json = None) -> None:
    """List the releases that nodes can install."""
    from rich.text import Text

    from ireefleet.cli.output import emit

    with open_fleet() as fleet:
        versions = fleet.releases()
    emit(map(Text, versions), versions, json)


@toolchain.command()
@with_fleet_options
def add(
    name: Annotated[str, typer.Argument(help="What to call it, such as my-branch.")],
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="DIR|WHEEL...",
            help="A build or install folder, or the wheels of a compiler and its runtime.",
        ),
    ],
) -> None:
    """Register your own IREE, which the fleet ships to the nodes that need it."""
    from ireefleet.reports.listings import contents_of

    with open_fleet() as fleet:
        fleet.add_toolchain(name, *paths)
        added = next(each for each in fleet.toolchains() if each.name == name)
    say(f"{name} is {contents_of(added)}.")
    say(f"Registered. Use it with: ireefleet run MODEL --toolchain {name}")


@toolchain.command()
@with_fleet_options
def remove(name: Annotated[str, typer.Argument(help="The name that it was added under.")]) -> None:
    """Forget a registered toolchain. Jobs that have it keep it."""
    with open_fleet() as fleet:
        fleet.remove_toolchain(name)
