"""The process of a local agent, which a command may start before there is any scheduler.

The agent then loads its code and probes the machine on another core, while the command is still
loading its own. That takes a quarter off the time of a small job.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Pipe

from ireefleet.base.module_process import ModuleCommand, ModuleProcess, is_our_program
from ireefleet.base.process_sessions import inherited_environment, kill_session
from ireefleet.base.settings import Settings
from ireefleet_jobs.base.errors import FleetError

PIPES = 3
HANDOVER = "IREEFLEET_EARLY_AGENT"
"""Tells a scheduler of an early agent: its process id, and the descriptors of its pipes."""

_early: "AgentProcess | None" = None


@dataclass
class AgentProcess:
    pid: int
    fds: list[int]
    child: ModuleProcess | None = None
    """Unless another process started it."""
    is_killed: bool = False
    """Then its id may soon be another's."""

    @staticmethod
    def start(*, may_fork: bool, like: ModuleCommand | None = None) -> "AgentProcess":
        pairs = [Pipe() for _ in range(PIPES)]
        theirs = [pipe.fileno() for _, pipe in pairs]
        command = replace(
            like or ModuleCommand(""),
            module="ireefleet_workers.node.local_agent",
            arguments=[str(fd) for fd in theirs],
            passed_fds=theirs,
        )
        child = ModuleProcess(command, may_fork=may_fork)
        return AgentProcess(child.pid, [os.dup(ours.fileno()) for ours, _ in pairs], child)

    @staticmethod
    def handed_over() -> "AgentProcess | None":
        if not (text := os.environ.pop(HANDOVER, "")):
            return None
        pid, *fds = map(int, text.split())
        return AgentProcess(pid, fds)

    def handover(self) -> dict[str, str]:
        return {HANDOVER: " ".join(map(str, (self.pid, *self.fds)))}

    def kill(self) -> None:
        """With the compilers that it has started, which are in its group."""
        if self.is_killed:
            return
        self.is_killed = True
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        kill_session(self.pid)  # An early one leads its own.
        if self.child:
            self.child.wait(5)


@contextmanager
def early_agent() -> Iterator[None]:
    """For a command that is about to run a job, if that will be on the local executor."""
    global _early
    with suppress(OSError, FleetError):  # Opening the fleet will say what is wrong.
        settings = Settings.resolve()
        is_local = not os.environ.get("IREEFLEET_SERVER") and settings.executor in (None, "local")
        if is_local and is_our_program():  # Another program has loaded our code already.
            _early = _start_early(settings)
    started = _early
    try:
        yield
    finally:
        if started:
            started.kill()


def take_early_agent() -> AgentProcess | None:
    """The taker must close its descriptors once it has passed them on."""
    global _early
    taken, _early = _early, None
    return taken


def _start_early(settings: Settings) -> AgentProcess:
    settings.home.mkdir(parents=True, exist_ok=True)
    with settings.scheduler_log.open("ab") as log, open(os.devnull, "rb") as nothing:  # noqa: PTH123
        like = ModuleCommand(
            "",
            environment=inherited_environment(),
            stdin=nothing.fileno(),
            output=log.fileno(),
            leads_session=True,
        )
        return AgentProcess.start(may_fork=True, like=like)
