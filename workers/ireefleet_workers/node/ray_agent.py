"""The agent as a Ray actor."""

from dataclasses import replace
from typing import Any

import ray

from ireefleet_workers.node.agent import Agent as _Agent
from ireefleet_workers.node.settings import AgentSettings


class Agent(_Agent):
    """Ray shows its process under this class's name."""

    def __init__(self, settings: AgentSettings) -> None:
        of_ray = ray._private.worker._global_node.get_temp_dir_path()
        super().__init__(replace(settings, private=(*settings.private, of_ray)))


def start_agent(ray_node_id: str, settings: AgentSettings) -> Any:
    """An agent on one Ray node. Ray never restarts it or retries for it: the scheduler does."""
    pinned = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray_node_id}}
    return ray.remote(Agent).options(**pinned, max_concurrency=16).remote(settings)
