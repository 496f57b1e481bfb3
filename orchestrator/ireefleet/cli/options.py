"""Options that several commands share."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ireefleet.cli.completion import job_names

if TYPE_CHECKING:
    from ireefleet.base.settings import Settings
    from ireefleet.client.fleet import Fleet

_SECRET_OPTIONS = ("--db", "--token")

Command = Callable[..., None]

JobReference = Annotated[
    str,
    typer.Argument(help="A job's id, the start of one, or a job's name.", autocompletion=job_names),
]
Json = Annotated[
    Path | None,
    typer.Option("--json", metavar="FILE", help="Also write it as JSON; - for standard output."),
]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        "--label", metavar="KEY=VALUE", help="A job's label, such as branch=main. Repeatable."
    ),
]
RayTokenFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="The cluster's shared secret. Default: ray-token in the home."
    ),
]


RayPorts = Annotated[
    str | None,
    typer.Option(
        "--ray-ports",
        metavar="FIRST-LAST",
        help="The ports that Ray may listen on here, for a firewall. Default: any.",
    ),
]
ConfineMode = Annotated[
    str | None,
    typer.Option(
        metavar="default|strict|off",
        help="Whether to confine the code that jobs bring; strict is the default's other name "
        "[IREEFLEET_CONFINE].",
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="read:PATH|write:PATH|network",
        help="Let confined code do this too. Repeatable [IREEFLEET_ALLOW].",
    ),
]


def settings_with(confine: str | None, allow: list[str] | None) -> "Settings":
    from ireefleet.base.settings import Settings
    from ireefleet_jobs.base import confinement

    if confine:
        os.environ[confinement.VARIABLE] = confine
    if allow:
        os.environ[confinement.GRANTS_VARIABLE] = ",".join(allow)
    return Settings.resolve()


def move_secrets_off_the_command_line() -> None:
    """Start again with them in the environment alone. Any process can read another's arguments."""
    kept, words = [], iter(sys.orig_argv)
    for word in words:
        if word in _SECRET_OPTIONS:
            next(words, None)
        elif word.partition("=")[0] not in _SECRET_OPTIONS:
            kept.append(word)
    if kept != sys.orig_argv:
        os.execv(sys.executable, [sys.executable, *kept[1:]])


def open_fleet() -> "Fleet":
    from ireefleet.client.fleet import Fleet

    return Fleet()


@contextmanager
def fleet_on_demand() -> Iterator[Callable[[], "Fleet"]]:
    """For a command that may be given only files, and then needs no store."""
    with ExitStack() as stack:
        yield functools.cache(lambda: stack.enter_context(open_fleet()))


def labels_of(words: list[str] | None) -> dict[str, str]:
    from ireefleet_jobs.base.errors import at
    from ireefleet_jobs.spec.labels import parse_labels

    with at("--label"):
        return parse_labels(words or ())


def choose_fleet(
    server: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Use this server, and not this machine [IREEFLEET_SERVER]."
        ),
    ] = None,
    token: Annotated[
        str | None,
        typer.Option(metavar="SECRET", help="Your token for that server [IREEFLEET_TOKEN]."),
    ] = None,
    home: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="The folder for the store and the cache [IREEFLEET_HOME]."
        ),
    ] = None,
    db: Annotated[
        str | None, typer.Option(metavar="URL", help="The database [IREEFLEET_DB].")
    ] = None,
    artifacts: Annotated[
        str | None,
        typer.Option(metavar="DIR|s3://…", help="Where large files go [IREEFLEET_ARTIFACTS]."),
    ] = None,
    executor: Annotated[
        str | None,
        typer.Option(metavar="local|ray", help="What starts the work [IREEFLEET_EXECUTOR]."),
    ] = None,
    attach: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="The file that lists this machine's boards [IREEFLEET_ATTACH]."
        ),
    ] = None,
) -> None:
    """Each of these options is another way to set its variable."""
    given = {"SERVER": server, "TOKEN": token, "HOME": home, "DB": db, "ARTIFACTS": artifacts}
    given |= {"EXECUTOR": executor, "ATTACH": attach}
    os.environ.update({f"IREEFLEET_{name}": value for name, value in given.items() if value})


def with_options(group: Callable[..., object], keyword: str = "") -> Callable[[Command], Command]:
    """Add a function's parameters to a command, which gets what it returns as `keyword`."""
    shared = inspect.signature(group).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def combined(**values: object) -> None:
            made = group(**{name: values.pop(name) for name in shared})
            command(**values, **({keyword: made} if keyword else {}))

        own = [p for name, p in inspect.signature(command).parameters.items() if name != keyword]
        parameters = [*own, *shared.values()]
        combined.__dict__["__signature__"] = inspect.Signature(parameters)
        combined.__annotations__ = {each.name: each.annotation for each in parameters}
        return combined

    return decorate


with_fleet_options = with_options(choose_fleet)
