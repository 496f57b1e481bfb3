"""An agent that is a Ray actor."""

from typing import Any

import ray

from ireefleet.executors.handles import AgentError, AgentLostError, reason_of
from ireefleet_workers.node.ray_agent import start_agent
from ireefleet_workers.node.settings import AgentSettings


class RayHandle:
    def __init__(self, ray_node_id: str, settings: AgentSettings) -> None:
        self._actor = start_agent(ray_node_id, settings)

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        return answer_of(getattr(self._actor, method).remote(*arguments), timeout)

    def tell(self, method: str, *arguments: object) -> None:
        getattr(self._actor, method).remote(*arguments)

    def kill(self) -> None:
        ray.kill(self._actor)


def answer_of(call: Any, timeout: float | None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.GetTimeoutError:
        raise AgentLostError("its agent stopped answering") from None
    except ray.exceptions.RayActorError:
        raise AgentLostError("its agent died") from None
    except ray.exceptions.RayError as error:
        raise AgentError(reason_of(error)) from None
