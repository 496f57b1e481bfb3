"""Commands for whoever runs a fleet for others: the server, its tokens, webhooks and space."""

import sys
import time
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter
from rich.prompt import Confirm

from ireefleet.base.terminal import say
from ireefleet.cli.invocation import Cli
from ireefleet.cli.machines import HostOptions, Port
from ireefleet.cli.options import (
    AgeOption,
    FileOption,
    JsonOption,
    LabelOptions,
    SizeOption,
    Word,
    labels_of,
)
from ireefleet.reports.listings import render_collected, render_webhooks
from ireefleet.reports.printing import TextTable
from ireefleet_jobs.base.errors import RequestError, SpecError, UnavailableError, at
from ireefleet_jobs.base.units import parse_age, parse_kept_size, parse_size
from ireefleet_jobs.results.administration import Retention, checked_address

_RESULTS_OUTLIVE_FILES = 12
_WEBHOOK_PATIENCE = 20.0
_NEEDS_A_SERVER = "Only a server delivers messages, so they wait until `ireefleet serve` runs here."
_WebhookName = Annotated[Word, Parameter(help="The webhook's name.")]
_TokenName = Annotated[Word, Parameter(help="Whose token it is. Jobs belong to this name.")]


@Parameter(name="*", group=Group("Retention", sort_key=2))
@dataclass(frozen=True, kw_only=True)
class RetentionOptions:
    retain_age: AgeOption = None
    """Remove artifacts and logs after this long, such as 30d."""
    retain_size: SizeOption = None
    """Keep at most this much of artifacts."""
    retain_results: AgeOption = None
    """Remove whole jobs after this long [12 × --retain-age]."""
    retain_dry_run: bool = False
    """Only log what those three would remove."""

    def rule(self) -> Retention | None:
        """Give what a server removes by itself, or None if nothing."""
        age = _age_to_keep("--retain-age", self.retain_age)
        results_age = _age_to_keep("--retain-results", self.retain_results)
        with at("--retain-size"):
            size = None if self.retain_size is None else parse_kept_size(self.retain_size)
        if age is None and size is None and results_age is None:
            if self.retain_dry_run:
                raise RequestError(
                    "--retain-dry-run needs a rule. Add --retain-age or --retain-size."
                )
            return None
        if age and results_age and results_age < age:
            raise RequestError("Verdicts must outlive their files. Raise --retain-results.")
        rule = Retention(older_than=age or results_age, max_size=size, logs_older_than=age)
        results_age = results_age or (age and _RESULTS_OUTLIVE_FILES * age)
        return rule.replace(results_older_than=results_age, dry_run=self.retain_dry_run)


def _age_to_keep(option: str, text: str | None) -> float | None:
    """Read an age after which verdicts or a server's files go. It may not be 0."""
    with at(option):
        seconds = None if text is None else parse_age(text)
        if seconds == 0:
            raise ValueError(f'{text!r} is not an age to keep things for. Write it like "30d".')
    return seconds


def serve(
    *,
    host: str = "127.0.0.1",
    port: Port = 8340,
    tls_cert: FileOption = None,
    tls_key: FileOption = None,
    behind_tls_proxy: bool = False,
    max_upload: SizeOption = "64GiB",
    public_url: Annotated[str | None, Parameter(metavar="URL")] = None,
    ray: Annotated[str | None, Parameter(metavar="HOST[:PORT]")] = None,
    hosting: HostOptions = HostOptions(),
    retention: RetentionOptions = RetentionOptions(),
    cli: Cli,
) -> None:
    """Run the queue and its API until stopped.

    Args:
        host: The address to listen on [127.0.0.1].
        port: The port to listen on [8340].
        tls_cert: A PEM certificate chain.
        tls_key: The certificate's private key.
        behind_tls_proxy: Serve plain HTTP beyond loopback, since a proxy ends TLS.
        max_upload: The largest file to take [64GiB].
        public_url: Its address, for links in webhooks.
        ray: Run tasks on this head's cluster.
    """
    cli.hide_secrets()
    from ireefleet.executors.ray.access import choose_ray_token, head_address, port_range
    from ireefleet.server import serving

    rule = retention.rule()
    settings = hosting.applied_to(cli.settings)
    if ray and settings.attach:
        raise RequestError("A cluster's devices are its nodes'. Give --attach to `ireefleet node`.")
    if ray and settings.executor == "local":
        raise RequestError("--ray needs the executor `ray`. Drop --executor or IREEFLEET_EXECUTOR.")
    if tls_key and not tls_cert:
        raise RequestError("--tls-key needs --tls-cert. Give both.")
    if hosting.ray_ports and not ray:
        raise RequestError("--ray-ports goes with --ray. Without it, Ray listens on loopback only.")
    with at("--public-url"):
        public_url = public_url and checked_address(public_url).rstrip("/")
    with at("--max-upload"):
        listening = serving.ListenSettings(
            host, port, tls_cert, tls_key, parse_size(max_upload), public_url, behind_tls_proxy
        )
    address = ray and head_address(ray)
    if address:
        choose_ray_token(settings, hosting.ray_token_file)
    ports = port_range(hosting.ray_ports, port) if hosting.ray_ports else None
    serving.serve(settings, listening, address, ports, rule)


def gc(
    *,
    older_than: AgeOption = None,
    max_size: SizeOption = None,
    logs_older_than: AgeOption = None,
    results_older_than: AgeOption = None,
    dry_run: bool = False,
    json: JsonOption = None,
    cli: Cli,
) -> None:
    """Remove old artifacts, and if asked, old logs and jobs. Pinned jobs and baselines stay.

    Args:
        older_than: Remove artifacts unused for this long, such as 30d.
        max_size: Keep at most this much of artifacts, such as 50GiB.
        logs_older_than: Also the tasks and logs of jobs that ended this long ago.
        results_older_than: Also those jobs themselves, with verdicts and times.
        dry_run: Only say what would go.
    """
    _age_to_keep("--results-older-than", results_older_than)
    try:
        collected = cli.fleet.gc(
            older_than,
            max_size,
            logs_older_than=logs_older_than,
            results_older_than=results_older_than,
            dry_run=dry_run,
        )
    except SpecError as error:
        raise SpecError(error.problem, origin=f"--{error.place[-1]}".replace("_", "-")) from None
    cli.outputs.emit(render_collected(collected), collected, json)


def create_token(
    name: _TokenName,
    /,
    *,
    role: Annotated[str, Parameter(metavar="view|submit|admin")] = "submit",
    max_priority: int | None = None,
    speaks_for: Annotated[tuple[str, ...], Parameter(metavar="BRANCH")] = (),
    cli: Cli,
) -> None:
    """Print a new token. It cannot be shown again.

    Args:
        role: What it may do [submit].
        max_priority: The highest priority that its jobs may have.
        speaks_for: Make its jobs on this branch everybody's baselines. Repeatable.
    """
    print(
        cli.fleet.create_token(name, role.lower(), max_priority=max_priority, speaks_for=speaks_for)
    )


def list_tokens(*, json: JsonOption = None, cli: Cli) -> None:
    """List the names and roles."""
    users = cli.fleet.tokens()
    rows = []
    for user in users:
        cap = "" if user.max_priority is None else str(user.max_priority)
        rows.append((user.name, user.role.value, cap, ", ".join(user.speaks_for)))
    cli.outputs.emit([TextTable(("NAME", "ROLE", "MAX PRIORITY", "SPEAKS FOR"), rows)], users, json)


def revoke_token(name: _TokenName, /, *, cli: Cli) -> int:
    """Stop accepting a token, at once."""
    if [user.name for user in cli.fleet.tokens() if user.role == "admin"] == [name]:
        say(
            f"Warning: {name} has the last admin token. Without it, only a restart of the "
            "server, or IREEFLEET_ADMIN_TOKEN there, gives you another.",
            sys.stderr,
        )
        if sys.stdin.isatty() and not Confirm.ask("Revoke it?", default=False):
            return 1
    cli.fleet.revoke_token(name)
    return 0


def add_webhook(
    name: _WebhookName,
    url: Word,
    /,
    *,
    event: Annotated[tuple[str, ...], Parameter(metavar="NAME")] = (),
    label: LabelOptions = (),
    format: Annotated[str, Parameter(metavar="json|slack")] = "json",
    cli: Cli,
) -> None:
    """Register an address, and print the secret that signs its messages. It is shown only now.

    Args:
        url: Where the server posts its messages.
        event: job.finished, job.new_failure or device.quarantined. Repeatable. Default: all.
        format: The messages' form [json].
    """
    print(cli.fleet.add_webhook(name, url, events=event, labels=labels_of(label), format=format))
    if not cli.server:
        say(_NEEDS_A_SERVER, sys.stderr)


def list_webhooks(*, json: JsonOption = None, cli: Cli) -> None:
    """List the webhooks, and how their deliveries go."""
    found = cli.fleet.webhooks()
    cli.outputs.emit(render_webhooks(found), found, json)


def try_webhook(name: _WebhookName, /, *, cli: Cli) -> int:
    """Send a test message, and say whether the receiver took it."""
    earlier = {each.name: each.last_try_at for each in cli.fleet.webhooks()}
    cli.fleet.test_webhook(name)
    deadline = time.monotonic() + _WEBHOOK_PATIENCE
    while time.monotonic() < deadline:
        time.sleep(0.2)
        for each in cli.fleet.webhooks():
            if each.name == name and each.last_try_at != earlier.get(name):
                again = " It will be tried again." if each.waiting else ""
                say(each.last_error + again if each.last_error else "Delivered.")
                return bool(each.last_error)
    why = "See `ireefleet webhook list`." if cli.server else _NEEDS_A_SERVER
    raise UnavailableError(f"The message has not been tried yet. {why}")


def remove_webhook(name: _WebhookName, /, *, cli: Cli) -> None:
    """Forget a webhook, with the messages that wait for it."""
    cli.fleet.remove_webhook(name)
