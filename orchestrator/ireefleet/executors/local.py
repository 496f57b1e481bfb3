"""Keep one agent on this machine, behind pipes or in this process, and replace a lost one."""

import logging
import os
import threading
import time
from abc import abstractmethod
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from ireefleet.base.processes import AgentProcess
from ireefleet.executors.events import NodeJoined, NodeLeft, NodesProbed
from ireefleet.executors.executor import Executor, ExecutorSettings, SchedulerAccess
from ireefleet.executors.link import AgentError, AgentHandle, AgentLostError, NodeLink, reason_of
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_workers.node import pipes
from ireefleet_workers.node.settings import AgentSettings

_OWN_PIPES = {"collect": 1, "take": 2}
"""A pipe carries one call at a time, and these two must wait for no other."""
log = logging.getLogger(__name__)


class PipeHandle:
    """An agent in a process of this machine. Until `begin`, that process only warms up."""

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
    """An agent in this very process, for a bundle, which ends with its one job."""

    def __init__(self, endpoint: object) -> None:
        self._endpoint = endpoint

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return getattr(self._endpoint, method)(*arguments)

    def tell(self, method: str, *arguments: object) -> None:
        self.call(method, *arguments)

    def kill(self) -> None:
        """Do nothing, since it ends with the process."""


class SingleNodeExecutor(Executor):
    def start(self, settings: ExecutorSettings, scheduler: SchedulerAccess) -> None:
        threading.Thread(target=self._keep, args=(settings, scheduler), daemon=True).start()

    @abstractmethod
    def _start_agent(self, settings: AgentSettings) -> AgentHandle: ...

    def _keep(self, settings: ExecutorSettings, scheduler: SchedulerAccess) -> None:
        while not self.is_ending:
            try:
                if not scheduler.still_leads():
                    return
                self._serve(settings.agent, scheduler)
            except UnavailableError:  # The store's: a node's errors come as text.
                time.sleep(1)
            except Exception as error:
                if self.is_ending:
                    return
                is_bug = not isinstance(error, AgentError)
                log.error("Its agent does not start: %s.", reason_of(error), exc_info=is_bug)
                os._exit(3)  # The supervisor starts another scheduler, or says why it gave up.

    def _serve(self, settings: AgentSettings, scheduler: SchedulerAccess) -> None:
        """Start the agent and serve its link, until the agent is lost."""
        link = NodeLink(partial(self._start_agent, settings), scheduler.artifacts, scheduler.emit)
        self.links[link.node.name] = link
        scheduler.emit(NodeJoined(link.node))
        scheduler.emit(NodesProbed())
        reason = link.serve()
        del self.links[link.node.name]
        scheduler.emit(NodesProbed(is_whole=False))
        scheduler.emit(NodeLeft(link.node.name, reason))


class LocalExecutor(SingleNodeExecutor):
    def __init__(self) -> None:
        super().__init__()
        self._agent = PipeHandle(AgentProcess.handed_over() or AgentProcess.start(may_fork=True))
        self._has_begun = False

    def end(self) -> None:
        super().end()
        self._agent.kill()

    def _start_agent(self, settings: AgentSettings) -> AgentHandle:
        if self._has_begun:
            self._agent = PipeHandle(AgentProcess.start(may_fork=False))
        self._has_begun = True
        self._agent.begin(settings)
        return self._agent


class InProcessExecutor(SingleNodeExecutor):
    """An executor whose node is an `AgentCalls` in the scheduler's own process."""

    def __init__(self, endpoint: object) -> None:
        super().__init__()
        self._agent = InProcessHandle(endpoint)

    def _start_agent(self, settings: AgentSettings) -> AgentHandle:
        return self._agent
