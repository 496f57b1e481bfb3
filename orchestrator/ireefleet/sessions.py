"""A process that leads a session of its own, from both sides. Ray's processes live in such.

The session marks all that the process starts, so none of it can be left behind. The process reads
its settings from standard input, and takes the end of that input as the order to leave. So it also
leaves when the process that started it is killed.
"""

import ctypes
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn

import psutil

from ireefleet.logs import configure_logs
from ireefleet_jobs.errors import UnavailableError
from ireefleet_workers.resources import LOCKS_VARIABLE, locks_folder

log = logging.getLogger(__name__)

_LONGEST_RAY_FOLDER = 43
"""Bytes. Ray puts sockets below it, whose paths are limited."""
_PR_SET_CHILD_SUBREAPER = 36


class SessionProcess:
    """The starter's side."""

    def __init__(
        self,
        module: str,
        given: Mapping[str, Any],
        log_file: IO[bytes] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Without a file, it logs in full to our own standard error."""
        # Ray hands a driver's folder to its workers' sys.path, so it must be an empty one.
        self._folder = _new_folder()
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("IREEFLEET_")}
        inherited |= locks_setting()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            cwd=self._folder,
            env=inherited | dict(environment or {}),
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        self._input = self._process.stdin
        with suppress(BrokenPipeError):  # It died already, which `status` will show.
            self._input.write(json.dumps([given, log_file is None]).encode() + b"\n")

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def end(self, patience: float = 20) -> None:
        try:
            with suppress(OSError, subprocess.TimeoutExpired):
                self._input.close()
                self._process.wait(patience)
        finally:
            _kill_session(self._process.pid)
            self._process.wait()
            shutil.rmtree(self._folder, ignore_errors=True)


@dataclass(frozen=True)
class Session:
    """The process's own side."""

    given: dict[str, Any]
    leaving: threading.Event
    folder: Path

    def clear(self) -> None:
        """Kill all that it started, and reap it: a container's first process may never do so."""
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _kill_session(os.getpid())
        with suppress(ChildProcessError):
            for _ in range(400):
                if not os.waitpid(-1, os.WNOHANG)[0]:
                    time.sleep(0.005)
        shutil.rmtree(self.folder, ignore_errors=True)


def run_as_session(main: Callable[[Session], int]) -> NoReturn:
    given, is_verbose = json.loads(sys.stdin.readline())
    configure_logs(verbose=is_verbose)
    session, status = Session(given, threading.Event(), Path.cwd()), 1
    signal.signal(signal.SIGTERM, lambda *_: session.leaving.set())

    def await_end_of_input() -> None:
        os.read(0, 1)
        session.leaving.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    try:
        status = main(session)
    except UnavailableError as error:
        log.error("%s", error)
    except Exception as error:
        log.exception("%r", error)
    finally:
        session.clear()
        os._exit(status)  # Ray's own exit handlers would wait for the processes that we ended.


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
            f"Ray has no folder to work in: {error}. Check that TMPDIR exists and has room."
        ) from None


def _kill_session(session_id: int) -> None:
    """End every process of a session that we started, except the caller."""
    for _ in range(200):
        members = [pid for pid in psutil.pids() if _is_live_member(pid, session_id)]
        if not members:
            return
        for pid in members:
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        time.sleep(0.01)


def _is_live_member(pid: int, session_id: int) -> bool:
    with suppress(OSError, psutil.Error):
        is_member = pid != os.getpid() and os.getsid(pid) == session_id
        return is_member and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
