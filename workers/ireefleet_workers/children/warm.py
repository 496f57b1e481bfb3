"""A child that stays alive between tasks, and the node's side of the server that forks it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_workers.children import process
from ireefleet_workers.children.fork_server import NOT_STARTED
from ireefleet_workers.children.process import ChildLog, kill_tree, start_python
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, Watchdog, failed
from ireefleet_workers.runner import wire

IN_MEMORY = 16 << 20
"""The most bytes of tensors that a node itself holds for one task. More stay in files."""

_LOADING_PATIENCE = 300
_DYING_PATIENCE = 5

Response = tuple[wire.Header, list[wire.Payload]]


@dataclass(eq=False)
class WarmChild:
    pid: int
    channel: socket.socket
    log: ChildLog
    reap: Callable[[], int | None]
    """Gives its exit status, or None if it does not die."""
    folder: Path | None = None
    """Its own. It may write in `work` and `tmp`, and read in `given`."""
    spins_when_idle: bool = False
    on_stuck: Callable[[], None] = lambda: None
    kept_files: dict[tuple[tuple[str, str], ...], Path] = field(default_factory=dict)
    """The folders that it keeps for its next tasks, by their files, the latest last."""
    uses: int = 0
    is_spent: bool = False
    """It must serve no further task."""
    status: int | None = None

    def ask(
        self,
        request: wire.Header,
        payloads: Sequence[wire.Payload],
        child_limits: ChildLimits,
        watchdog: Watchdog,
        new_file: Callable[[], Path] | None = None,
    ) -> Response:
        """Send a request and wait for its reply. With `new_file`, a large reply goes to files."""
        with watchdog.watching(self.pid, child_limits, self.log, self._hang_up) as watch:
            try:
                self._signal_if_it_spins(signal.SIGCONT)
                wire.send(self.channel, request, payloads)
                header, sizes = wire.receive_header(self.channel)
                reply = header, self._receive(sizes, new_file)
                self._signal_if_it_spins(signal.SIGSTOP)
            except (EOFError, ConnectionError, ProcessLookupError):
                reply = None
        if reply is not None and not watch.breach:
            return reply
        if (status := self.end()) == NOT_STARTED and not (self.uses or watch.breach):
            raise failed(Fault.NODE_ERROR, f"{child_limits.who} does not start. See the log.")
        raise TaskFailedError(watch.death(status))

    def is_alive(self) -> bool:
        try:
            return bool(self.channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def end(self) -> int:
        if self.status is None:
            kill_tree(self.pid)
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)  # What it started and then orphaned.
            if (status := self.reap()) is None:
                self.on_stuck()
            self.status = -signal.SIGKILL if status is None else status
            self.channel.close()
        return self.status

    def discard(self) -> None:
        self.end()
        self.log.close()
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _receive(self, sizes: list[int], new_file: Callable[[], Path] | None) -> list[wire.Payload]:
        if new_file and sum(map(abs, sizes)) > IN_MEMORY:
            return [wire.read_into_file(self.channel, size, new_file()) for size in sizes]
        return [wire.read(self.channel, size) for size in sizes]

    def _hang_up(self) -> None:
        """A process that is stuck in a driver outlives SIGKILL, and would never answer."""
        with suppress(OSError):
            self.channel.shutdown(socket.SHUT_RDWR)

    def _signal_if_it_spins(self, number: int) -> None:
        if self.spins_when_idle:
            os.kill(self.pid, number)


class ForkServer:
    """Forks children in a few milliseconds each. It starts again whenever it is needed."""

    def __init__(self, preloaded: Sequence[str], threads: int) -> None:
        self._preloaded = preloaded
        self._threads = threads
        self._lock = threading.Lock()
        self._log, self._alive = ChildLog(), 0
        self._process, self._control = self._start()

    def fork(self, settings: wire.Header) -> WarmChild:
        ours, theirs = socket.socketpair()
        log = ChildLog()
        with self._lock, theirs:
            if self._process.poll() is not None:
                self._control.close()
                self._process, self._control = self._start()
            control = self._control
            pid = self._exchange(control, json.dumps(settings).encode(), theirs.fileno(), log.fd)
            if pid is None:
                self._end()
                ours.close()
                log.close()
                raise OSError(f"the parent of its children has died. {self._log.take()}".strip())
            self._alive += 1
        return WarmChild(pid, ours, log, lambda: self._reap(control, pid))

    def rest(self) -> None:
        """End the process if it has no child."""
        with self._lock:
            if not self._alive:
                self._end()

    def close(self) -> None:
        self._end()
        self._log.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        module = "ireefleet_workers.children.fork_server"
        process, control = start_python(module, self._log, *self._preloaded, threads=self._threads)
        control.settimeout(_LOADING_PATIENCE)
        return process, control

    def _end(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()

    def _reap(self, control: socket.socket, pid: int) -> int | None:
        """Reap a child. One that does not die is abandoned, or the server could fork no other."""
        has_died = process.dies_within(pid, _DYING_PATIENCE)
        with self._lock:
            self._alive -= 1
            if not has_died:
                return None
            status = self._exchange(control, str(pid).encode())
        return -signal.SIGKILL if status is None else status

    @staticmethod
    def _exchange(control: socket.socket, message: bytes, *fds: int) -> int | None:
        try:
            socket.send_fds(control, [message], fds)
            return int(control.recv(32))
        except (OSError, ValueError):
            return None
