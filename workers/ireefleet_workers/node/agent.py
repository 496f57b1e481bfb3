"""The agent: the one process of ours on a node, which lives as long as its scheduler wants it."""

import os
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import platformdirs
import psutil

from ireefleet_jobs.base import confinement
from ireefleet_jobs.base.confinement import ConfinementMode, Grants
from ireefleet_jobs.spec.attachments import read_attachments
from ireefleet_workers.base.privacy import make_home, make_private_folder
from ireefleet_workers.base.resources import collect_garbage_rarely
from ireefleet_workers.children.process import kill_tree
from ireefleet_workers.children.protection import ConfinementPolicy
from ireefleet_workers.node.order_queue import AgentCalls
from ireefleet_workers.node.settings import ATTACH_VARIABLE, AgentSettings
from ireefleet_workers.node.worker import WarmUp, Worker

_ORPHANED_AFTER = 60.0


class Agent(AgentCalls):
    """A node's `Worker` and `AgentCalls`, set up from the scheduler's settings and its own."""

    def __init__(self, settings: AgentSettings, warm_up: WarmUp | None = None) -> None:
        home = os.environ.get("IREEFLEET_HOME") or platformdirs.user_data_dir("ireefleet")
        root = Path(home).expanduser() / settings.folder
        if not Path(settings.folder).is_absolute():
            make_home(Path(home).expanduser())
        make_private_folder(root)
        self._heard_at = time.monotonic()
        mark = root / "agent"
        name = uuid.uuid4().hex
        mark.write_text(name)
        threading.Thread(target=self._exit_when_unwanted, args=(mark, name), daemon=True).start()
        tempfile.gettempdir()  # Fixed now, while it is where every other fleet has its locks.
        mode = ConfinementMode.named(os.environ.get(confinement.VARIABLE)) or ConfinementMode(
            settings.confine
        )
        attach = settings.attach or os.environ.get(ATTACH_VARIABLE)
        attachments = read_attachments(Path(attach)) if attach else []
        configs = [each.ssh_config for each in attachments]
        grants = Grants.parse(os.environ.get(confinement.GRANTS_VARIABLE) or settings.grants)
        protection = ConfinementPolicy(mode, [*settings.private, home, str(root), *configs], grants)
        worker = Worker(
            root, protection, name=settings.name, most_slots=settings.most_slots, warm_up=warm_up
        )
        worker.attach(attachments)
        super().__init__(worker)
        collect_garbage_rarely()

    def collect(self, patience: float) -> list[Any]:
        self._heard_at = time.monotonic()
        return super().collect(patience)

    def _exit_when_unwanted(self, mark: Path, name: str) -> None:
        """Exit if the scheduler is silent for a minute, or a newer agent has taken the folder."""
        while time.monotonic() - self._heard_at < _ORPHANED_AFTER:
            with suppress(OSError):
                if mark.read_text() not in (name, ""):  # A later scheduler's agent has come.
                    break
            time.sleep(0.5)
        exit_with_children()


def exit_with_children() -> NoReturn:
    for child in psutil.Process().children():
        kill_tree(child.pid)
    os._exit(0)
