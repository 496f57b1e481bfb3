"""Our own child processes: schedulers and nodes, which lead sessions, and local agents.

A session marks all that its leader starts, so none of it can be left behind. The leader reads its
settings from standard input, and takes the end of that input as the order to leave. So it also
leaves when the process that started it is killed.
"""

import ctypes
import json
import logging
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from ireefleet.base.logs import configure_logs
from ireefleet.base.settings import Settings
from ireefleet.base.startup import ModuleCommand, ModuleProcess
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_workers.base.resources import LOCKS_VARIABLE, locks_folder

log = logging.getLogger(__name__)

_LONGEST_RAY_FOLDER = 43
"""Bytes. Ray puts sockets below it, whose paths are limited."""
_PR_SET_CHILD_SUBREAPER = 36
PIPES = 3
HANDOVER = "IREEFLEET_EARLY_AGENT"
"""Tells a scheduler of an early agent: its process id, and the descriptors of its pipes."""


class SupervisedProcess:
    """A process that we started as the leader of a session, and can end with all of that."""

    def __init__(
        self,
        module: str,
        given: Mapping[str, Any],
        log_file: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
        *,
        may_fork: bool = False,
        passed_fds: Sequence[int] = (),
    ) -> None:
        """Without a file, it logs in full to our own standard error."""
        inherited = inherited_environment()
        # Ray hands a driver's folder to its workers' sys.path, so it must be an empty one.
        self._folder = _new_folder()
        theirs, ours = os.pipe()
        self._input = os.fdopen(ours, "wb", buffering=0)
        command = ModuleCommand(
            module,
            folder=self._folder,
            environment=inherited | dict(environment or {}),
            stdin=theirs,
            output=log_file.fileno() if log_file else None,
            passed_fds=passed_fds,
            leads_session=True,
        )
        try:
            self._process = ModuleProcess(command, may_fork=may_fork)
        finally:
            os.close(theirs)
        with suppress(BrokenPipeError):  # It died already, which `status` will show.
            self._input.write(json.dumps([given, log_file is None]).encode() + b"\n")

    @property
    def status(self) -> int | None:
        return self._process.status

    def end(self, patience: float = 20) -> None:
        try:
            self._input.close()
            self._process.wait(patience)
        finally:
            kill_session(self._process.pid)
            self._process.wait(patience)
            shutil.rmtree(self._folder, ignore_errors=True)


@dataclass(frozen=True)
class ProcessContext:
    """What a `SupervisedProcess` has within itself: its settings, and the order to leave."""

    given: dict[str, Any]
    folder: Path

    @cached_property
    def leaving(self) -> threading.Event:
        """Set when it is told to leave. Until this is first used, the process has one thread."""
        leaving = threading.Event()

        def await_end_of_input() -> None:
            os.read(0, 1)
            leaving.set()

        signal.signal(signal.SIGTERM, lambda *_: leaving.set())
        threading.Thread(target=await_end_of_input, daemon=True).start()
        return leaving

    def clear(self) -> None:
        """Kill all that it started, and reap it: a container's first process may never do so."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        kill_session(os.getpid())
        with suppress(ChildProcessError):
            for _ in range(400):
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.005)
        shutil.rmtree(self.folder, ignore_errors=True)


def run_as_session(main: Callable[[ProcessContext], int]) -> NoReturn:
    with os.fdopen(0, "rb", closefd=False) as settings:
        given, is_verbose = json.loads(settings.readline())
    configure_logs(verbose=is_verbose)
    session, status = ProcessContext(given, Path.cwd()), 1
    try:
        status = main(session)
    except UnavailableError as error:
        log.error("%s", error)
    except Exception as error:
        log.exception("%r", error)
    finally:
        session.clear()
        os._exit(status)  # Ray's own exit handlers would wait for the processes that we ended.


def inherited_environment() -> dict[str, str]:
    """Our own variables may hold secrets, and what they set reaches a child in other ways."""
    others = {k: v for k, v in os.environ.items() if not k.startswith("IREEFLEET_")}
    return others | locks_setting()


def locks_setting() -> dict[str, str]:
    """The variable, if it is set. Its folder is never made: a mistyped one would share no lock."""
    if not os.environ.get(LOCKS_VARIABLE):
        return {}
    folder = Path(locks_folder()).expanduser().absolute()
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UnavailableError(
            f"{LOCKS_VARIABLE} names {folder}, which is no folder that this user can write in. "
            "Make it one, or name another."
        )
    return {LOCKS_VARIABLE: str(folder)}


def _new_folder() -> str:
    try:
        roomy = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_RAY_FOLDER - 20
        return tempfile.mkdtemp(prefix="ireefleet-", dir=None if roomy else "/tmp")
    except OSError as error:
        raise UnavailableError(
            f"There is no folder to work in: {error}. Check that TMPDIR exists and has room."
        ) from None


def kill_session(session_id: int) -> None:
    """End every process of a session that we started, except the caller."""
    for _ in range(1000):
        members = [pid for pid in psutil.pids() if _is_live_member(pid, session_id)]
        if not members:
            return
        for pid in members:
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        time.sleep(0.002)


def _is_live_member(pid: int, session_id: int) -> bool:
    with suppress(OSError, psutil.Error):
        is_member = pid != os.getpid() and os.getsid(pid) == session_id
        return is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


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
        """Kill the agent and its compilers, which are in its process group."""
        if self.is_killed:
            return
        self.is_killed = True
        with suppress(OSError):
            os.killpg(self.pid, signal.SIGKILL)
        kill_session(self.pid)  # An early one leads its own.
        if self.child:
            self.child.wait(5)


@dataclass
class HeadStart:
    """A command that has its own process has one. Its scheduler may then be forked."""

    agent: AgentProcess | None = None
    """It loads its code and probes the machine on another core, while the command loads its own."""

    def start_agent(self, settings: Settings) -> AgentProcess:
        settings.home.mkdir(parents=True, exist_ok=True)
        with settings.scheduler_log.open("ab") as log, Path(os.devnull).open("rb") as nothing:
            like = ModuleCommand(
                "",
                environment=inherited_environment(),
                stdin=nothing.fileno(),
                output=log.fileno(),
                leads_session=True,
            )
            self.agent = AgentProcess.start(may_fork=True, like=like)
        return self.agent

    def take_agent(self) -> AgentProcess | None:
        """Give the agent, once. The taker must close its descriptors when it has passed them on."""
        agent = self.agent
        self.agent = None
        return agent
