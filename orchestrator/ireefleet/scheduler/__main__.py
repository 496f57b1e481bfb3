"""The scheduler's process: stand by, lead while it holds the lease, and leave when told to."""

import logging
import pkgutil
from contextlib import suppress
from pathlib import Path

from ireefleet.base.process_sessions import ProcessContext, run_as_session
from ireefleet.base.settings import EXECUTORS, Settings
from ireefleet.executors.executor import Executor, ExecutorSettings
from ireefleet.scheduler.leader_watch import LeaderWatch
from ireefleet.scheduler.supervisor import AGAIN
from ireefleet.store import Store
from ireefleet.store.database import SupersededError
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_workers.base.resources import collect_garbage_rarely
from ireefleet_workers.children.linux import name_this_process
from ireefleet_workers.node.settings import AgentSettings

log = logging.getLogger("ireefleet.scheduler")


def main(session: ProcessContext) -> int:
    name_this_process("ireefleet-sched")
    collect_garbage_rarely()
    given = session.given
    executor: Executor = pkgutil.resolve_name(EXECUTORS[given["executor"]])()
    from ireefleet.scheduler.leader import Leader  # While a local agent loads its own code.

    store = Store.open(settings := Settings(Path(given["home"]), given["db"]))
    executor_settings = _executor_settings(session, store, settings)
    try:
        if term := _stand_by(store, session):
            Leader(
                store,
                term,
                executor,
                executor_settings,
                home=settings.home,
                leaving=session.leaving,
                for_server=given["for_server"],
            ).run()
    except SupersededError:
        log.warning("another scheduler has taken over")
        return AGAIN
    finally:
        executor.end()
    session.clear()  # Our agent goes first, since a successor's will use the same folder.
    store.leases.release(given["holder"])
    return 0


def _executor_settings(
    session: ProcessContext, store: Store, settings: Settings
) -> ExecutorSettings:
    given = session.given
    # Two fleets may use one cluster, and each one's agents want a folder to themselves.
    folder = f"fleets/{store.records.fleet_id()}" if given["ray"] else str(settings.node_folder)
    private = (str(settings.home), *store.local_paths(), *given["keys"])
    ports = range(*given["ports"]) if given["ports"] else None
    agent = AgentSettings(
        folder, given["confine"], private, attach=given["attach"], grants=given["grants"]
    )
    return ExecutorSettings(agent, session.folder, given["ray"], ports)


def _stand_by(store: Store, session: ProcessContext) -> int | None:
    """The term, or None if told to leave first."""
    holder, for_server = session.given["holder"], session.given["for_server"]
    watch, leaving = LeaderWatch(Path(session.given["home"]), holder), session.leaving
    while True:
        with suppress(UnavailableError):
            for dead in watch.the_dead():
                store.leases.release(dead)
            if term := store.leases.acquire(holder, as_server=for_server):
                return term
        if leaving.wait(0.1):
            return None


if __name__ == "__main__":
    run_as_session(main)
