"""Keeps a scheduler process going, and leaves nothing of it behind."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from ireefleet.settings import Settings
from ireefleet_jobs.errors import SchedulerError, UnavailableError

AGAIN = 75
"""The exit status of a scheduler that lost its lease, and may simply be started again."""

_MOST_FAILURES = 3
_FORGIVEN_AFTER = 30.0
_LONGEST_RAY_FOLDER = 43
"""Bytes. Ray puts sockets below it, whose paths are limited."""


class Supervisor:
    def __init__(
        self, settings: Settings, release_lease: Callable[[str], None], *, for_server: bool
    ) -> None:
        self._for_server = for_server
        self._settings, self._release_lease = settings, release_lease
        self._log = settings.home / "scheduler.log"
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._holder = self._ray_folder = ""
        self._started_at = 0.0
        self._failures = 0

    def ensure_running(self) -> None:
        with self._lock:
            if self._process and self._process.poll() is None:
                return
            if self._process:
                lasted = time.monotonic() - self._started_at > _FORGIVEN_AFTER
                is_fault = self._process.returncode not in (0, AGAIN)
                self._failures = (0 if lasted else self._failures) + is_fault
                self._clean_up(self._process)
            if self._failures >= _MOST_FAILURES:
                self._failures = 0
                raise SchedulerError(self._explain_failures())
            self._start()

    def stop(self) -> None:
        with self._lock:
            if process := self._process:
                assert process.stdin
                try:
                    with suppress(OSError, subprocess.TimeoutExpired):
                        process.stdin.close()
                        process.wait(timeout=20)
                finally:
                    self._clean_up(process)

    def _start(self) -> None:
        self._holder, self._started_at = secrets.token_hex(8), time.monotonic()
        roomy = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_RAY_FOLDER - 20
        self._ray_folder = tempfile.mkdtemp(prefix="ireefleet-", dir=None if roomy else "/tmp")
        with nullcontext() if self._for_server else self._log.open("ab") as log:
            # A session of its own keeps Ctrl-C away, and marks every process that it starts.
            # Ray hands a driver's folder to its workers' sys.path, so it must be an empty one.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ireefleet.scheduler"],
                cwd=self._ray_folder,
                env={k: v for k, v in os.environ.items() if not k.startswith("IREEFLEET_")},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        given = {"home": str(self._settings.home), "db": self._settings.db, "holder": self._holder}
        assert self._process.stdin
        with suppress(BrokenPipeError):  # It died already, which the next check will find.
            os.write(
                self._process.stdin.fileno(),
                json.dumps(
                    given | {"ray_folder": self._ray_folder, "for_server": self._for_server}
                ).encode()
                + b"\n",
            )

    def _explain_failures(self) -> str:
        if self._for_server:
            return "The scheduler keeps stopping. The lines before this one say why."
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        with suppress(ValueError, KeyError, TypeError):
            last = json.loads(last)["message"]
        return f"The scheduler keeps stopping: {last}\nSee {self._log}, and run `ireefleet doctor`."

    def _clean_up(self, process: subprocess.Popen[bytes]) -> None:
        self._process = None
        kill_session(process.pid)
        process.wait()
        if process.stdin:
            process.stdin.close()
        shutil.rmtree(Path(self._ray_folder), ignore_errors=True)
        with suppress(UnavailableError):  # Then the lease runs out by itself.
            self._release_lease(self._holder)


def kill_session(session_id: int) -> None:
    """End every process of a session that we started, except the caller. Ray's are among them."""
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
