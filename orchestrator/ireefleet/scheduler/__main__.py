"""The scheduler's process: stand by, lead while it holds the lease, and leave when told to."""

import fcntl
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ireefleet.base.processes import ProcessContext, run_as_session
from ireefleet.base.settings import EXECUTORS, Settings
from ireefleet.executors.executor import Executor, ExecutorSettings
from ireefleet.scheduler.supervisor import AGAIN
from ireefleet.store import Store
from ireefleet.store.database import SupersededError
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_workers.base.resources import collect_garbage_rarely
from ireefleet_workers.children.process import name_this_process
from ireefleet_workers.node.settings import AgentSettings

log = logging.getLogger("ireefleet.scheduler")


class SchedulerLocks:
    """Tells which schedulers of this home have died. Each locks a file for as long as it lives."""

    def __init__(self, home: Path, holder: str) -> None:
        self._folder = home / "schedulers"
        with suppress(OSError):  # On a full disk, the lease still runs out by itself.
            self._folder.mkdir(exist_ok=True)
            fcntl.flock(os.open(self._folder / holder, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)

    def the_dead(self) -> Iterator[str]:
        """Yield the dead schedulers. Each is forgotten once the caller has asked for the next."""
        for path in self._folder.glob("*"):
            with suppress(OSError), path.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                yield path.name
                path.unlink()


def main(process: ProcessContext) -> int:
    name_this_process("ireefleet-sched")
    collect_garbage_rarely()
    given = process.given
    executor: Executor = pkgutil.resolve_name(EXECUTORS[given["executor"]])()
    from ireefleet.scheduler.leader import Leader  # While a local agent loads its own code.

    settings = Settings(Path(given["home"]), given["db"])
    store = Store.open(settings)
    executor_settings = _executor_settings(process, store, settings)
    try:
        if term := _stand_by(store, process):
            Leader(
                store,
                term,
                executor,
                executor_settings,
                home=settings.home,
                leaving=process.leaving,
                for_server=given["for_server"],
            ).run()
    except SupersededError:
        log.warning("another scheduler has taken over")
        return AGAIN
    finally:
        executor.end()
    process.clear()  # Our agent goes first, since a successor's will use the same folder.
    store.leases.release(given["holder"])
    return 0


def _executor_settings(
    process: ProcessContext, store: Store, settings: Settings
) -> ExecutorSettings:
    given = process.given
    # Two fleets may use one cluster, and each one's agents want a folder to themselves.
    folder = f"fleets/{store.records.fleet_id()}" if given["ray"] else str(settings.node_folder)
    private = (str(settings.home), *store.local_paths(), *given["keys"])
    ports = range(*given["ports"]) if given["ports"] else None
    agent = AgentSettings(
        folder, given["confine"], private, attach=given["attach"], grants=given["grants"]
    )
    return ExecutorSettings(agent, process.folder, given["ray"], ports)


def _stand_by(store: Store, process: ProcessContext) -> int | None:
    """Wait for the lease, and give its term, or None if told to leave first."""
    holder = process.given["holder"]
    watch = SchedulerLocks(Path(process.given["home"]), holder)
    while True:
        with suppress(UnavailableError):
            for dead in watch.the_dead():
                store.leases.release(dead)
            if term := store.leases.acquire(holder, as_server=process.given["for_server"]):
                return term
        if process.leaving.wait(0.1):
            return None


if __name__ == "__main__":
    run_as_session(main)
