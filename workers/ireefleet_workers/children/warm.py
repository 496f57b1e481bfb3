"""Children that stay alive between tasks: runners, and one kind for each frontend."""

import os
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ireefleet_workers.children.process import Log, kill_tree, start_python
from ireefleet_workers.children.watchdog import Allowance, TaskFailedError, Watchdog
from ireefleet_workers.runner import wire

RUNNER = "runner"
_WARM_TOOLCHAINS = 4
_MOST_USES = 500
"""Runtimes and frameworks keep a little of everything they have seen."""


class Kind(NamedTuple):
    name: str
    """`RUNNER`, or a frontend's."""
    python_path: str = ""
    threads: int = 0
    is_restless: bool = False
    """It must be stopped between requests. With an open Vulkan device, IREE's threads wait on
    semaphores, which lavapipe does by polling: two cores, for as long as the process lives."""

    @staticmethod
    def for_request(request: wire.Header, python_path: str) -> "Kind":
        """The runner that serves it."""
        return Kind(RUNNER, python_path, is_restless=request["device"].startswith("vulkan"))


@dataclass(eq=False)
class Child:
    pid: int
    channel: socket.socket
    log: Log
    reap: Callable[[], int]
    is_restless: bool = False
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
                self._signal_if_restless(signal.SIGCONT)
                wire.send(self.channel, request, buffers)
                reply = wire.receive(self.channel)
                self._signal_if_restless(signal.SIGSTOP)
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

    def _signal_if_restless(self, number: int) -> None:
        if self.is_restless:
            os.kill(self.pid, number)


class RunnerParent:
    """Forks runners in a few milliseconds each."""

    def __init__(self, python_path: str) -> None:
        self._python_path, self._lock = python_path, threading.Lock()
        self._log, self._alive = Log(), 0
        self._process, self._control = self._start()

    def fork(self, *, is_restless: bool) -> Child:
        ours, theirs = socket.socketpair()
        log = Log()
        with self._lock, theirs:
            if self._process.poll() is not None:
                self._control.close()
                self._process, self._control = self._start()
            control = self._control
            pid = self._exchange(control, b"fork", theirs.fileno(), log.fd)
            self._alive += pid is not None
        if pid is None:
            raise OSError(f"IREE's runtime does not start: {self._log.take()}")
        return Child(pid, ours, log, lambda: self._reap(control, pid), is_restless)

    def rest(self) -> None:
        """End the process if it has no runner. The next fork starts it again."""
        with self._lock:
            if not self._alive:
                self._control.close()
                self._process.wait()

    def close(self) -> None:
        self._control.close()
        self._process.wait()
        self._log.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        return start_python(
            "ireefleet_workers.runner",
            self._log,
            kind=socket.SOCK_SEQPACKET,
            python_path=self._python_path,
        )

    def _reap(self, control: socket.socket, pid: int) -> int:
        with self._lock:
            self._alive -= 1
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
    """Idle children, of which the longest idle goes when there are too many."""

    def __init__(self) -> None:
        self._parents = {"": RunnerParent("")}
        self._idle: list[tuple[Kind, Child]] = []
        self._most_idle = 8 + 2 * len(os.sched_getaffinity(0))
        self._lock = threading.Lock()

    def take(self, kind: Kind, fresh: bool = False) -> Child:
        while child := self._take_idle(kind):
            if child.is_alive() and not fresh:
                return child
            self.discard(child)
            if fresh:  # One goes for the one that comes, so the pool does not grow.
                break
        return self.start(kind)

    def start(self, kind: Kind) -> Child:
        if kind.name == RUNNER:
            with self._lock:
                if kind.python_path not in self._parents:
                    for parent in list(self._parents.values())[1:-_WARM_TOOLCHAINS]:
                        parent.rest()
                    self._parents[kind.python_path] = RunnerParent(kind.python_path)
            return self._parents[kind.python_path].fork(is_restless=kind.is_restless)
        process, channel = start_python(
            "ireefleet_workers.frontends",
            log := Log(),
            kind.name,
            python_path=kind.python_path,
            threads=kind.threads,
        )
        return Child(process.pid, channel, log, process.wait)

    def give_back(self, kind: Kind, child: Child) -> None:
        surplus = [child]
        if child.uses < _MOST_USES and child.status is None:
            with self._lock:
                self._idle.append((kind, child))
                surplus = [self._idle.pop(0)[1]] if len(self._idle) > self._most_idle else []
        for each in surplus:
            self.discard(each)

    @staticmethod
    def discard(child: Child) -> None:
        child.end()
        child.log.close()

    def close(self) -> None:
        while self._idle:
            self.discard(self._idle.pop()[1])
        for parent in self._parents.values():
            parent.close()

    def _take_idle(self, kind: Kind) -> Child | None:
        with self._lock:
            fitting = (i for i in reversed(range(len(self._idle))) if self._idle[i][0] == kind)
            return None if (index := next(fitting, None)) is None else self._idle.pop(index)[1]
