"""What every command has: the options that choose a fleet, that fleet, and its outputs."""

import os
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, NoReturn

from cyclopts import Group, Parameter

from ireefleet.base.processes import HeadStart
from ireefleet.base.settings import Settings
from ireefleet_jobs.base.errors import FleetError

if TYPE_CHECKING:
    from ireefleet.cli.outputs import Outputs
    from ireefleet.client.connection import Connection
    from ireefleet.client.fleet import Fleet

INTERRUPTED_STATUS = 130
_SECRET_OPTIONS = ("--db", "--token")
_TERMINALS = [fd for fd in (1, 2) if os.isatty(fd)]
"""As they were at the start: one that has hung up no longer says that it is a terminal."""


@Parameter(name="*", group=Group("Which fleet", sort_key=9))
@dataclass(frozen=True, kw_only=True)
class FleetOptions:
    server: Annotated[str | None, Parameter(metavar="URL")] = None
    """Use this server, and not this machine [IREEFLEET_SERVER]."""
    token: Annotated[str | None, Parameter(metavar="SECRET")] = None
    """Your token for that server [IREEFLEET_TOKEN]."""
    home: Annotated[str | None, Parameter(metavar="DIR")] = None
    """The folder for the store and the cache [IREEFLEET_HOME]."""
    db: Annotated[str | None, Parameter(metavar="URL")] = None
    """The database [IREEFLEET_DB]."""
    artifacts: Annotated[str | None, Parameter(metavar="DIR|s3://…")] = None
    """Where large files go [IREEFLEET_ARTIFACTS]."""
    executor: Annotated[str | None, Parameter(metavar="local|ray")] = None
    """What starts the work [IREEFLEET_EXECUTOR]."""
    attach: Annotated[str | None, Parameter(metavar="FILE")] = None
    """The file that lists this machine's boards [IREEFLEET_ATTACH]."""


class Invocation:
    """One run of a command. It imports and opens each part when that is first used."""

    def __init__(self, options: FleetOptions, head_start: HeadStart | None) -> None:
        self.options = options
        self.server = options.server or os.environ.get("IREEFLEET_SERVER")
        self._head_start = head_start
        self._cleanup = ExitStack()

    @cached_property
    def settings(self) -> Settings:
        given = self.options
        return Settings.resolve(given.home, given.db, given.artifacts, given.executor, given.attach)

    @cached_property
    def connection(self) -> "Connection":
        from ireefleet.client.fleet import connect

        token = self.options.token or os.environ.get("IREEFLEET_TOKEN")
        connection = connect(self.server, token, self.settings, self._head_start)
        self._cleanup.callback(connection.close)
        return connection

    @cached_property
    def fleet(self) -> "Fleet":
        from ireefleet.client.fleet import Fleet

        return Fleet._over(self.connection)

    @cached_property
    def outputs(self) -> "Outputs":
        from ireefleet.cli.outputs import Outputs

        return Outputs(self.settings.home)

    def start_agent(self) -> None:
        """Start a local agent for the job that is about to come, if that will need one."""
        with suppress(OSError, FleetError):  # Opening the fleet will say what is wrong.
            if self._head_start and not self.server and self.settings.executor in (None, "local"):
                self._cleanup.callback(self._head_start.start_agent(self.settings).kill)

    def hide_secrets(self) -> None:
        """Start again with them in the environment, since any process can read our arguments."""
        kept = []
        words = iter(sys.orig_argv)
        for word in words:
            if word in _SECRET_OPTIONS:
                next(words, None)
            elif word.partition("=")[0] not in _SECRET_OPTIONS:
                kept.append(word)
        if kept != sys.orig_argv:
            given = {"IREEFLEET_DB": self.options.db, "IREEFLEET_TOKEN": self.options.token}
            secrets = {name: value for name, value in given.items() if value}
            os.execve(sys.executable, [sys.executable, *kept[1:]], os.environ | secrets)

    def close(self) -> None:
        self._cleanup.close()


Cli = Annotated[Invocation, Parameter(parse=False)]
"""The parameter by which a command gets its invocation."""


def end_on_hangup() -> None:
    """Have a closed terminal end the command as Ctrl-C does."""
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under `nohup`, it goes on.
        signal.signal(signal.SIGHUP, _interrupt)


def leave_the_terminal() -> None:
    """Writing to it would now fail, and cut the clean-up short. So would a second SIGHUP."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        for fd in _TERMINALS:
            if not os.isatty(fd):
                os.dup2(nowhere.fileno(), fd)


def _interrupt(*_: object) -> NoReturn:
    leave_the_terminal()
    raise KeyboardInterrupt
