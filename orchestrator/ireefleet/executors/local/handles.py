"""An agent on this machine: in a process of its own behind pipes, or in the scheduler's."""

import threading
from contextlib import suppress
from dataclasses import astuple
from multiprocessing.connection import Connection
from typing import Any

from ireefleet.base.agent_process import AgentProcess
from ireefleet.executors.handles import AgentError, AgentLostError
from ireefleet_workers.node import pipes
from ireefleet_workers.node.settings import AgentSettings

_OWN_PIPES = {"collect": 1, "take": 2}
"""A pipe carries one call at a time, and these two must wait for no other."""


class PipeHandle:
    """Until `begin`, the process only warms up."""

    def __init__(self, process: AgentProcess) -> None:
        self._process = process
        self._pipes = [(Connection(fd), threading.Lock()) for fd in process.fds]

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
        self._process.kill()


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
