"""The command line. Commands import what they need when they run, so that `--help` is quick."""

import atexit
import gc
import os
import signal
import sys
from itertools import filterfalse
from typing import Annotated

import typer

from ireefleet.base.module_process import allow_forking
from ireefleet.base.terminal import say
from ireefleet.cli import admin, browse, changes, explain, machine, run, speed, toolchains, webhooks
from ireefleet.cli.hangup import end_on_hangup
from ireefleet.cli.help import CommandsByTask, examples_of
from ireefleet.cli.options import with_fleet_options
from ireefleet_jobs.base.errors import FleetError, RequestError
from ireefleet_jobs.base.text import is_unicode

app = typer.Typer(
    help="Compile models with IREE, check them on the hardware you have, and keep the results.",
    no_args_is_help=True,
    cls=CommandsByTask,
    epilog=examples_of(""),
    context_settings={"max_content_width": 120},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    run.submit,
    run.wait,
    run.cancel,
    run.retry,
    run.resubmit,
    run.pin,
    run.unpin,
    browse.show,
    browse.jobs,
    browse.logs,
    browse.inspect,
    browse.fetch,
    browse.repro,
    browse.trace,
    explain.explain,
    changes.diff,
    changes.history,
    speed.compare,
    speed.bisect,
    machine.node,
    machine.doctor,
    admin.serve,
    admin.gc,
):
    app.command(epilog=examples_of(command.__name__))(with_fleet_options(command))
for name, group in (
    ("devices", machine.devices),
    ("toolchain", toolchains.toolchain),
    ("token", admin.tokens),
    ("webhook", webhooks.webhooks),
):
    app.add_typer(group, name=name, epilog=examples_of(name))
    for each in group.registered_commands:
        assert each.callback
        each.epilog = examples_of(f"{name} {each.name or each.callback.__name__}")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ireefleet {version('ireefleet')}")
        raise typer.Exit


@app.callback()
@with_fleet_options
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Takes the fleet's options before a command's name, as each command does after it."""


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    end_on_hangup()
    allow_forking()
    # numpy would start a thread for each core, which takes time, and rules out a fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # Searching for them is slow.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(500_000)  # Most commands are over before there is garbage worth a search.
    sys.modules["httpx._main"] = None  # type: ignore[assignment]  # Its command line is slow to load.
    # Typer would build the options of every command, where only one's are needed.
    if wanted := [
        c for c in app.registered_commands if c.callback and [c.callback.__name__] == sys.argv[1:2]
    ]:
        app.registered_commands, app.registered_groups = wanted, []
    atexit.register(gc.freeze)  # Spares the interpreter a last search as it ends.
    try:
        sys.exit(call(sys.argv[1:]))
    except BrokenPipeError:
        os._exit(1)


def call(arguments: list[str]) -> int:
    """Carry out one command in this process, and give its exit status."""
    try:
        if word := next(filterfalse(is_unicode, arguments), None):
            raise RequestError(f"{word!a} is not UTF-8. Change it, or set PYTHONUTF8=1.")
        app(arguments, prog_name="ireefleet")
    except FleetError as error:
        say(f"error: {error}", sys.stderr)
        return 2 if isinstance(error, RequestError) else 3
    except SystemExit as end:  # Typer ends every command so.
        return int(end.code or 0)
    return 0
