"""Commands for whoever runs a fleet for others."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.base.terminal import say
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
    with_options,
)
from ireefleet.cli.retention_options import retention_from_options, stated_age
from ireefleet_workers.node.settings import ATTACH_VARIABLE

if TYPE_CHECKING:
    from ireefleet_jobs.results.administration import Retention

tokens = typer.Typer(help="Manage the tokens that a server accepts.", no_args_is_help=True)


@with_options(retention_from_options, "retention")
def serve(
    retention: "Retention | None",
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8340,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A PEM certificate chain.")
    ] = None,
    tls_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
    behind_tls_proxy: Annotated[
        bool,
        typer.Option(
            "--behind-tls-proxy", help="Serve plain HTTP beyond loopback, since a proxy ends TLS."
        ),
    ] = False,
    max_upload: Annotated[
        str, typer.Option(metavar="SIZE", help="The largest file to take.")
    ] = "64GiB",
    public_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Its address, for links in webhooks.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="Run tasks on this head's cluster.")
    ] = None,
    ports: RayPorts = None,
    ray_token_file: RayTokenFile = None,
    confine: ConfineMode = None,
    allow: Allow = None,
) -> None:
    """Run the queue and its API until stopped."""
    move_secrets_off_the_command_line()
    from ireefleet.executors.ray.access import choose_ray_token, head_address
    from ireefleet.executors.ray.ports import port_range
    from ireefleet.server import serving
    from ireefleet_jobs.base.errors import RequestError, at
    from ireefleet_jobs.base.units import parse_size
    from ireefleet_jobs.results.webhooks import checked_address

    if ray and os.environ.get(ATTACH_VARIABLE):
        raise RequestError("A cluster's devices are its nodes'. Give --attach to `ireefleet node`.")
    if tls_key and not tls_cert:
        raise RequestError("--tls-key needs --tls-cert. Give both.")
    if ports and not ray:
        raise RequestError("--ray-ports goes with --ray. Without it, Ray listens on loopback only.")
    with at("--public-url"):
        public_url = public_url and checked_address(public_url).rstrip("/")
    with at("--max-upload"):
        listening = serving.ListenSettings(
            host, port, tls_cert, tls_key, parse_size(max_upload), public_url, behind_tls_proxy
        )
    settings, address = settings_with(confine, allow), ray and head_address(ray)
    if address and settings.executor == "local":
        raise RequestError("--ray needs the executor `ray`. Drop --executor or IREEFLEET_EXECUTOR.")
    if address:
        choose_ray_token(settings, ray_token_file)
    ray_ports = port_range(ports, port) if ports else None
    serving.serve(settings, listening, address, ray_ports, retention)


def gc(
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Remove artifacts unused for this long, such as 30d."),
    ] = None,
    max_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Keep at most this much of artifacts, such as 50GiB."),
    ] = None,
    logs_older_than: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also the tasks and logs of jobs that ended this long ago."
        ),
    ] = None,
    results_older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Also those jobs themselves, with verdicts and times."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: Json = None,
) -> None:
    """Remove old artifacts, and if asked, old logs and jobs. Pinned jobs and baselines stay."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.listings import render_collected

    with open_fleet() as fleet:
        collected = fleet.gc(
            older_than,
            max_size,
            logs_older_than=logs_older_than,
            results_older_than=stated_age("--results-older-than", results_older_than),
            dry_run=dry_run,
        )
    emit(render_collected(collected), collected, json)


@tokens.command("create")
@with_fleet_options
def create_token(
    name: Annotated[str, typer.Argument(help="Whose it is. Jobs belong to this name.")],
    role: Annotated[
        str, typer.Option(metavar="view|submit|admin", help="What it may do.")
    ] = "submit",
    max_priority: Annotated[
        int | None, typer.Option(help="The highest priority that its jobs may have.")
    ] = None,
    speaks_for: Annotated[
        list[str] | None,
        typer.Option(
            metavar="BRANCH", help="Make its jobs on this branch everybody's baselines. Repeatable."
        ),
    ] = None,
) -> None:
    """Print a new token. It cannot be shown again."""
    with open_fleet() as fleet:
        print(
            fleet.create_token(
                name, role.lower(), max_priority=max_priority, speaks_for=speaks_for or ()
            )
        )


@tokens.command("list")
@with_fleet_options
def list_tokens(json: Json = None) -> None:
    """List the names and roles."""
    from ireefleet.cli.output import emit
    from ireefleet.reports.tables import table

    with open_fleet() as fleet:
        users = fleet.tokens()
    rows = (
        (
            user.name,
            user.role.value,
            "" if user.max_priority is None else str(user.max_priority),
            ", ".join(user.speaks_for),
        )
        for user in users
    )
    emit([table(("NAME", "ROLE", "MAX PRIORITY", "SPEAKS FOR"), rows)], users, json)


@tokens.command("revoke")
@with_fleet_options
def revoke_token(name: Annotated[str, typer.Argument(help="Whose token.")]) -> None:
    """Stop accepting a token, at once."""
    with open_fleet() as fleet:
        if [user.name for user in fleet.tokens() if user.role == "admin"] == [name]:
            say(
                f"Warning: {name} has the last admin token. Without it, only a restart of the "
                "server, or IREEFLEET_ADMIN_TOKEN there, gives you another.",
                sys.stderr,
            )
            if sys.stdin.isatty():
                typer.confirm("Revoke it?", abort=True, err=True)
        fleet.revoke_token(name)
