"""The scheduler's process: stand by, lead while it holds the lease, and leave when told to.

It reads its settings from standard input, and takes the end of that input as the order to
leave. So it also leaves when the process that started it is killed.
"""

import ctypes
import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

from ireefleet.cluster.driver import Driver
from ireefleet.cluster.events import Event
from ireefleet.scheduler.engine import Engine
from ireefleet.scheduler.supervisor import AGAIN, kill_session
from ireefleet.settings import Settings
from ireefleet.store import Store
from ireefleet.store.lease import SupersededError
from ireefleet.store.ledger import ledger
from ireefleet_jobs.errors import UnavailableError

log = logging.getLogger("ireefleet.scheduler")

_POLL = 0.03
_DRAIN_SECONDS = 2.0
_PR_SET_CHILD_SUBREAPER = 36


def lead(store: Store, term: int, home: Path, ray_folder: Path, leaving: threading.Event) -> None:
    engine = Engine(store, term)
    events = SimpleQueue[Event]()
    driver: Driver | None = None
    deadline = float("inf")
    while time.monotonic() < deadline:
        draining = leaving.is_set()
        instructions = engine.step(_take(events), time.monotonic(), draining=draining)
        if draining:
            deadline = min(deadline, time.monotonic() + _DRAIN_SECONDS * engine.has_running_tasks)
        elif driver is None and engine.has_jobs:
            driver = Driver(store.artifacts, events.put, home / "node", ray_folder)
        if driver:
            driver.carry_out(instructions.orders, instructions.aborts)
    with ledger(store, term) as book:
        book.take_over()


def _take(events: SimpleQueue[Event]) -> list[Event]:
    """All that has happened, so that a busy scheduler commits in batches."""
    try:
        first = events.get(timeout=_POLL)
    except Empty:
        return []
    return [first, *(events.get() for _ in range(events.qsize()))]


def _end_descendants() -> None:
    """Kill them and reap them too: a container's first process may never reap an orphan."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    kill_session(os.getpid())
    with suppress(ChildProcessError):
        for _ in range(200):
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)


def main() -> int:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    given = json.loads(sys.stdin.readline())
    settings, holder = Settings(Path(given["home"]), given["db"]), given["holder"]
    leaving = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: leaving.set())

    def await_end_of_input() -> None:
        os.read(0, 1)
        leaving.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    store = Store.open(settings)
    try:
        while (term := store.leases.acquire(holder)) is None:
            if leaving.wait(0.1):
                return 0
        lead(store, term, settings.home, Path(given["ray_folder"]), leaving)
    except SupersededError:
        return AGAIN
    finally:
        # Our agent goes first, since a successor's will use the same folder.
        _end_descendants()
        shutil.rmtree(given["ray_folder"], ignore_errors=True)
    store.leases.release(holder)
    return 0


if __name__ == "__main__":
    status = 1
    try:
        status = main()
    except UnavailableError as error:
        log.error("%s", error)
    except Exception:
        log.exception("the scheduler failed")
    finally:
        os._exit(status)  # Ray's own exit handlers would wait for the processes that we ended.
