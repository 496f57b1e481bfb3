"""An agent on this machine: in a process of its own behind pipes, or in the scheduler's."""

import os
import signal
import threading
from contextlib import suppress
from dataclasses import astuple
from multiprocessing.connection import Pipe
from typing import Any

from ireefleet.base.module_process import ModuleCommand, ModuleProcess
from ireefleet.executors.handles import AgentError, AgentLostError
from ireefleet_workers.node import pipes
from ireefleet_workers.node.settings import AgentSettings

_OWN_PIPES = {"collect": 1, "take": 2}
"""A pipe carries one call at a time, and these two must wait for no other."""


class PipeHandle:
    """The process loads its code at once, and does nothing more until `begin`."""

    def __init__(self, *, may_fork: bool) -> None:
        pairs = [Pipe() for _ in range(len(_OWN_PIPES) + 1)]
        self._pipes = [(ours, threading.Lock()) for ours, _ in pairs]
        fds = [theirs.fileno() for _, theirs in pairs]
        command = ModuleCommand(
            "ireefleet_workers.node.local_agent", [str(fd) for fd in fds], passed_fds=fds
        )
        self._process = ModuleProcess(command, may_fork=may_fork)
        for _, theirs in pairs:
            theirs.close()

    def begin(self, settings: AgentSettings) -> None:
        with suppress(OSError):  # The first call will say that it has died.
            pipes.send(self._pipes[0][0], astuple(settings))

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        pipe, turn = self._pipes[_OWN_PIPES.get(method, 0)]
        try:
            with turn:
                pipes.send(pipe, (method, arguments))
                if timeout and not pipe.poll(timeout):
                    raise AgentLostError("its agent stopped answering")
                error, answer = pipes.receive(pipe)
        except (OSError, EOFError):
            raise AgentLostError("its agent died") from None
        if error:
            raise AgentError(error)
        return answer

    def tell(self, method: str, *arguments: object) -> None:
        with suppress(AgentError):
            self.call(method, *arguments)

    def kill(self) -> None:
        """With the compilers that it has started, which are in its group."""
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait(5)


class InProcessHandle:
    """For a bundle, which ends with its one job."""

    def __init__(self, endpoint: object) -> None:
        self._endpoint = endpoint

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return getattr(self._endpoint, method)(*arguments)

    def tell(self, method: str, *arguments: object) -> None:
        self.call(method, *arguments)

    def kill(self) -> None:
        """It ends with the process."""
