"""Children that stay alive between tasks: runners, and one kind for each frontend."""

import signal
import socket
import subprocess
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ireefleet_workers.children.process import Log, kill_tree, start_python
from ireefleet_workers.children.watchdog import Allowance, TaskFailedError, Watchdog
from ireefleet_workers.runner import wire

RUNNER = "runner"
_MOST_USES = 500
"""Runtimes and frameworks keep a little of everything they have seen."""


@dataclass(eq=False)
class Child:
    pid: int
    channel: socket.socket
    log: Log
    reap: Callable[[], int]
    uses: int = 0
    status: int | None = None

    def ask(
        self,
        request: wire.Header,
        buffers: Sequence[wire.Buffer],
        allowance: Allowance,
        watchdog: Watchdog,
    ) -> tuple[wire.Header, list[bytearray]]:
        with watchdog.watching(self.pid, allowance, self.log) as watch:
            try:
                wire.send(self.channel, request, buffers)
                reply = wire.receive(self.channel)
            except (EOFError, OSError):
                reply = None
        if reply is None or watch.breach:
            raise TaskFailedError(watch.death(self.end()))
        return reply

    def is_alive(self) -> bool:
        try:
            return bool(self.channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def end(self) -> int:
        if self.status is None:
            kill_tree(self.pid)
            self.status = self.reap()
            self.channel.close()
        return self.status


class RunnerParent:
    """Forks runners in a few milliseconds each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._log = Log()
        self._process, self._control = self._start()

    def fork(self) -> Child:
        ours, theirs = socket.socketpair()
        log = Log()
        with self._lock, theirs:
            if self._process.poll() is not None:
                self._control.close()
                self._process, self._control = self._start()
            control = self._control
            pid = self._exchange(control, b"fork", theirs.fileno(), log.fd)
        if pid is None:
            raise OSError(f"IREE's runtime does not start: {self._log.take()}")
        return Child(pid, ours, log, lambda: self._reap(control, pid))

    def close(self) -> None:
        self._control.close()
        self._process.wait()
        self._log.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        return start_python("ireefleet_workers.runner", self._log, kind=socket.SOCK_SEQPACKET)

    def _reap(self, control: socket.socket, pid: int) -> int:
        with self._lock:
            status = self._exchange(control, str(pid).encode())
        return -signal.SIGKILL if status is None else status

    @staticmethod
    def _exchange(control: socket.socket, message: bytes, *fds: int) -> int | None:
        try:
            socket.send_fds(control, [message], fds)
            return int(control.recv(32))
        except (OSError, ValueError):
            return None


class Pool:
    """Idle children by kind: `RUNNER`, or a frontend's name."""

    def __init__(self) -> None:
        self._runners = RunnerParent()
        self._idle: defaultdict[str, list[Child]] = defaultdict(list)
        self._lock = threading.Lock()

    def take(self, kind: str, fresh: bool = False) -> Child:
        with self._lock:
            while self._idle[kind]:
                child = self._idle[kind].pop()
                if child.is_alive() and not fresh:
                    return child
                self.discard(child)
                if fresh:  # One goes for the one that comes, so the pool does not grow.
                    break
        if kind == RUNNER:
            return self._runners.fork()
        log = Log()
        process, channel = start_python("ireefleet_workers.frontends", log, kind)
        return Child(process.pid, channel, log, process.wait)

    def give_back(self, kind: str, child: Child) -> None:
        if child.uses >= _MOST_USES or child.status is not None:
            self.discard(child)
            return
        with self._lock:
            self._idle[kind].append(child)

    @staticmethod
    def discard(child: Child) -> None:
        child.end()
        child.log.close()

    def close(self) -> None:
        for children in self._idle.values():
            while children:
                self.discard(children.pop())
        self._runners.close()
