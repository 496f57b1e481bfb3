"""The worker as a Ray actor, one on each node."""

import os
import tempfile
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import psutil
import ray

from ireefleet_jobs import confining
from ireefleet_jobs.confining import Confine
from ireefleet_workers.children.process import kill_tree
from ireefleet_workers.children.protection import Protection
from ireefleet_workers.endpoint import Endpoint
from ireefleet_workers.resources import collect_garbage_rarely
from ireefleet_workers.worker import Worker

_ORPHANED_AFTER = 60.0


@dataclass(frozen=True)
class AgentSettings:
    folder: str
    """A relative one lies in the node's own home."""
    confine: str
    """The scheduler's choice, which the node's own replaces."""
    private: Sequence[str]
    """The places of the scheduler's store and keys, which children must not reach."""
    name: str = ""
    most_slots: int | None = None


class Agent(Endpoint):
    def __init__(self, settings: AgentSettings) -> None:
        home = os.environ.get("IREEFLEET_HOME") or platformdirs.user_data_dir("ireefleet")
        (root := Path(home).expanduser() / settings.folder).mkdir(parents=True, exist_ok=True)
        self._heard_at = time.monotonic()
        (mark := root / "agent").write_text(name := uuid.uuid4().hex)
        threading.Thread(target=self._exit_when_unwanted, args=(mark, name), daemon=True).start()
        tempfile.gettempdir()  # Fixed now, while it is where every other fleet has its locks.
        mode = Confine.named(os.environ.get(confining.VARIABLE)) or Confine(settings.confine)
        of_ray = ray._private.worker._global_node.get_temp_dir_path()
        protection = Protection(mode, [*settings.private, home, str(root), of_ray])
        super().__init__(
            Worker(root, protection, name=settings.name, most_slots=settings.most_slots)
        )
        collect_garbage_rarely()

    def collect(self, patience: float) -> list[Any]:
        self._heard_at = time.monotonic()
        return super().collect(patience)

    def _exit_when_unwanted(self, mark: Path, name: str) -> None:
        """Ray ends an agent with its driver, but not with one that is frozen or cut off."""
        while time.monotonic() - self._heard_at < _ORPHANED_AFTER:
            with suppress(OSError):
                if mark.read_text() not in (name, ""):  # A later scheduler's agent has come.
                    break
            time.sleep(0.5)
        for child in psutil.Process().children():
            kill_tree(child.pid)
        os._exit(0)


def start_agent(ray_node_id: str, settings: AgentSettings) -> Any:
    """An agent on one Ray node. Ray never restarts it or retries for it: the scheduler does."""
    pinned = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray_node_id}}
    return ray.remote(Agent).options(**pinned, max_concurrency=16).remote(settings)
