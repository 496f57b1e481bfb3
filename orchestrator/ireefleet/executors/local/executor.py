"""Keeps one agent on this machine, and starts another if it is lost."""

import logging
import os
import threading
import time
from abc import abstractmethod
from functools import partial

from ireefleet.base.agent_process import AgentProcess
from ireefleet.executors.events import NodeJoined, NodeLeft, NodesProbed
from ireefleet.executors.executor import Executor, ExecutorSettings, SchedulerAccess
from ireefleet.executors.handles import AgentError, AgentHandle, reason_of
from ireefleet.executors.link import NodeLink
from ireefleet.executors.local.handles import InProcessHandle, PipeHandle
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_workers.node.settings import AgentSettings

log = logging.getLogger(__name__)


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
        """Until the agent is lost."""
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
    """Its node is an `Endpoint` in the scheduler's own process."""

    def __init__(self, endpoint: object) -> None:
        super().__init__()
        self._agent = InProcessHandle(endpoint)

    def _start_agent(self, settings: AgentSettings) -> AgentHandle:
        return self._agent
