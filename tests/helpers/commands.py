"""The command line, called in the test's own process."""

import contextlib
import io
import os
import subprocess
from dataclasses import dataclass
from unittest import mock

from support import Cli

from ireefleet import Fleet, cli
from ireefleet.client import fleet
from ireefleet.client.connection import Connection


class InProcessCli(Cli):
    """A call spares the second that Python takes to load us. `start` still makes a process."""

    def __call__(self, *arguments, env=None):
        words = [str(each) for each in arguments]
        stdout, stderr = _stream(), _stream()
        with (
            mock.patch.dict(os.environ, self.environment(env)),
            contextlib.chdir(self.cwd),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
        ):
            status = cli.call(words)
        return subprocess.CompletedProcess(words, status, _text_of(stdout), _text_of(stderr))


@dataclass
class SharedFleetCli(InProcessCli):
    """Whichever fleet a command asks for, it gets this open one, and cannot close it."""

    fleet: Fleet

    def __call__(self, *arguments, env=None):
        kept_open = _KeptOpen(self.fleet._transport)
        with mock.patch.object(fleet, "connect", lambda *_: Connection(kept_open)):
            return super().__call__(*arguments, env=env)

    def environment(self, more=None):
        """The fleet may start its scheduler during a call, which must not differ for that."""
        return {"IREEFLEET_HOME": str(self.home)} | (more or {})


class _KeptOpen:
    def __init__(self, transport):
        self._transport = transport

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def close(self):
        """Its owner closes it."""


def _stream():
    return io.TextIOWrapper(io.BytesIO(), "utf-8", "backslashreplace", write_through=True)


def _text_of(stream):
    return stream.buffer.getvalue().decode()
