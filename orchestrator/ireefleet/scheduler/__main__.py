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

from ireefleet.logs import configure_logs
from ireefleet.scheduler.leader import Leader
from ireefleet.scheduler.supervisor import AGAIN, kill_session
from ireefleet.settings import Settings
from ireefleet.store import Store
from ireefleet.store.lease import SupersededError
from ireefleet_jobs.errors import UnavailableError

log = logging.getLogger("ireefleet.scheduler")

_PR_SET_CHILD_SUBREAPER = 36


def _end_descendants() -> None:
    """Kill them and reap them too: a container's first process may never reap an orphan."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    kill_session(os.getpid())
    with suppress(ChildProcessError):
        for _ in range(200):
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(0.01)


def _stand_by(store: Store, holder: str, for_server: bool, leaving: threading.Event) -> int | None:
    """The term, or None if told to leave first."""
    while True:
        with suppress(UnavailableError):
            if term := store.leases.acquire(holder, as_server=for_server):
                return term
        if leaving.wait(0.1):
            return None


def main() -> int:
    given = json.loads(sys.stdin.readline())
    settings, holder = Settings(Path(given["home"]), given["db"]), given["holder"]
    for_server, ray_folder = given["for_server"], Path(given["ray_folder"])
    configure_logs(verbose=for_server)
    leaving = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: leaving.set())

    def await_end_of_input() -> None:
        os.read(0, 1)
        leaving.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    try:
        store = Store.open(settings)
        if term := _stand_by(store, holder, for_server, leaving):
            Leader(store, settings, term, ray_folder, leaving, for_server=for_server).run()
    except SupersededError:
        log.warning("another scheduler has taken over")
        return AGAIN
    finally:
        # Our agent goes first, since a successor's will use the same folder.
        _end_descendants()
        shutil.rmtree(ray_folder, ignore_errors=True)
    store.leases.release(holder)
    return 0


if __name__ == "__main__":
    status = 1
    try:
        status = main()
    except UnavailableError as error:
        log.error("%s", error)
    except Exception as error:
        log.exception("%r", error)
    finally:
        os._exit(status)  # Ray's own exit handlers would wait for the processes that we ended.
