"""The worker as a Ray actor, one on each node."""

import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
import psutil
import ray

from ireefleet_jobs import confining
from ireefleet_jobs.confining import Confine
from ireefleet_jobs.value import Digest
from ireefleet_workers.children.process import kill_tree
from ireefleet_workers.children.protection import Protection
from ireefleet_workers.desk import Desk
from ireefleet_workers.resources import collect_garbage_rarely
from ireefleet_workers.worker import Worker

_ORPHANED_AFTER = 60.0


class Agent:
    """It answers in plain lists, text and bytes, since the scheduler unpickles nothing."""

    def __init__(self, folder: str, confine: str, private: Sequence[str]) -> None:
        """A relative folder lies in this node's own home.

        `confine` is the scheduler's choice, which this node's own replaces. `private` are the
        places of the scheduler's store and keys, which children must not reach if they are here.
        """
        home = os.environ.get("IREEFLEET_HOME") or platformdirs.user_data_dir("ireefleet")
        (root := Path(home).expanduser() / folder).mkdir(parents=True, exist_ok=True)
        self._heard_at = time.monotonic()
        (mark := root / "agent").write_text(name := uuid.uuid4().hex)
        threading.Thread(target=self._exit_when_unwanted, args=(mark, name), daemon=True).start()
        tempfile.gettempdir()  # Fixed now, while it is where every other fleet has its locks.
        mode = Confine.named(os.environ.get(confining.VARIABLE)) or Confine(confine)
        of_ray = ray._private.worker._global_node.get_temp_dir_path()
        self._worker = Worker(root, Protection(mode, [*private, home, str(root), of_ray]))
        self._desk = Desk(self._worker)
        threading.Thread(target=self._worker.pool.keep_discarding_idle, daemon=True).start()
        collect_garbage_rarely()

    def describe(self) -> list[Any]:
        return [self._worker.node.model_dump_json(), self._worker.blobs.digests()]

    def take(self, orders: bytes, small: Mapping[Digest, bytes], aborts: Sequence[str]) -> None:
        """Orders come pickled, since Ray's own pickler takes three times as long."""
        self._desk.take(pickle.loads(orders), small)
        self._desk.abort(aborts)

    def collect(self, patience: float) -> list[Any]:
        """With the time on the clock that the replies' spans are in."""
        self._heard_at = time.monotonic()
        return [self._desk.collect(patience), time.monotonic()]

    def has(self, digest: Digest) -> bool:
        return self._worker.blobs.has(digest)

    def receive(self, transfer: str, chunk: bytes, digest: Digest | None) -> str | None:
        """Gives the JSON of a failure, if there is one."""
        try:
            self._worker.receive(transfer, chunk, digest)
        except OSError as error:
            return self._worker.failure_of(error).model_dump_json()
        return None

    def read(self, digest: Digest, offset: int, size: int) -> bytes:
        return self._worker.read(digest, offset, size)

    def drop(self, order_id: str) -> None:
        self._desk.drop(order_id)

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


def start_agent(ray_node_id: str, folder: str, confine: str, private: Sequence[str]) -> Any:
    """An agent on one Ray node. Ray never restarts it or retries for it: the scheduler does."""
    pinned = {"num_cpus": 0, "label_selector": {"ray.io/node-id": ray_node_id}}
    return ray.remote(Agent).options(**pinned, max_concurrency=16).remote(folder, confine, private)
