"""The scheduler's process: stand by, lead while it holds the lease, and leave when told to."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from ireefleet.cluster.driver import Driver, Venue
from ireefleet.scheduler.leader import Leader
from ireefleet.scheduler.supervisor import AGAIN
from ireefleet.scheduler.vigil import Vigil
from ireefleet.sessions import Session, run_as_session
from ireefleet.settings import Settings
from ireefleet.store import Store
from ireefleet.store.database import SupersededError
from ireefleet_jobs.errors import UnavailableError
from ireefleet_workers.resources import collect_garbage_rarely

log = logging.getLogger("ireefleet.scheduler")


def _stand_by(store: Store, session: Session) -> int | None:
    """The term, or None if told to leave first."""
    holder, for_server = session.given["holder"], session.given["for_server"]
    vigil = Vigil(Path(session.given["home"]), holder)
    while True:
        with suppress(UnavailableError):
            for dead in vigil.the_dead():
                store.leases.release(dead)
            if term := store.leases.acquire(holder, as_server=for_server):
                return term
        if session.leaving.wait(0.1):
            return None


def main(session: Session) -> int:
    collect_garbage_rarely()
    given = session.given
    store = Store.open(settings := Settings(Path(given["home"]), given["db"]))
    # Two fleets may use one cluster, and each one's agents want a folder to themselves.
    folder = f"fleets/{store.records.fleet_id()}" if given["ray"] else str(settings.node_folder)
    private = [str(settings.home), *store.local_paths(), *given["keys"]]
    ports = given["ports"] and range(*given["ports"])
    venue = Venue(given["ray"], session.folder, folder, given["confine"], private, ports)
    start_driver = partial(Driver, venue, store.artifacts)
    try:
        if term := _stand_by(store, session):
            Leader(
                store, settings, term, start_driver, session.leaving, for_server=given["for_server"]
            ).run()
    except SupersededError:
        log.warning("another scheduler has taken over")
        return AGAIN
    session.clear()  # Our agent goes first, since a successor's will use the same folder.
    store.leases.release(given["holder"])
    return 0


if __name__ == "__main__":
    run_as_session(main)
