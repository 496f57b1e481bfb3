"""Commands about the hardware and the installation."""

import typer

from ireefleet.cli.options import Json, open_fleet


def devices(json: Json = None) -> None:
    """List the fleet's devices."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import device_records, render_devices

    with open_fleet() as fleet:
        nodes = fleet.nodes()
    emit(render_devices(nodes), device_records(nodes), json)


def doctor(json: Json = None) -> None:
    """Check this machine, and say what it lacks and how to get it."""
    from ireefleet.cli.output import emit
    from ireefleet.doctor import examine
    from ireefleet.reports.terminal import table
    from ireefleet.settings import Settings

    findings = list(examine(Settings.resolve()))
    rows = [(each.subject, each.status, each.detail) for each in findings]
    emit([table(("CHECK", "STATUS", "DETAIL"), rows)], findings, json)
    raise typer.Exit(any(each.status == "broken" for each in findings))
