"""The right to run the queue. Each new holder gets a higher term, which its writes must prove."""

from dataclasses import dataclass

import sqlalchemy as sa

from ireefleet.store.database import LEASE_SECONDS, Database, SupersededError
from ireefleet.store.schema import lease

_WANTED_SECONDS = 3.0


@dataclass(frozen=True)
class LeaseState:
    term: int
    is_held: bool
    by_server: bool
    is_wanted: bool
    """A server waits for it, so an embedded scheduler is to yield and none is to take it."""
    pause: str
    """Why its holder starts no work, if it does not."""
    idle: str
    """Why its holder has nowhere to start work, if it has not."""

    @property
    def why_unready(self) -> str:
        """Say why no work can start, if so. A stuck scheduler soon loses the lease."""
        return (self.pause or self.idle) if self.is_held else "No scheduler is running."


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database
        held = sa.update(lease).where(lease.c.term == sa.bindparam("held"))
        self._renewal = held.values(expires_at=database.now() + LEASE_SECONDS)

    def state(self) -> LeaseState:
        now = self._database.now()
        query = sa.select(
            lease.c.term,
            lease.c.expires_at > now,
            lease.c.by_server,
            lease.c.wanted_until > now,
            lease.c.pause,
            lease.c.idle,
        )
        return LeaseState(*self._database.read(query).one())

    def acquire(self, holder: str, *, as_server: bool = False) -> int | None:
        """The new term, if the lease was free. A refused server asks the holder to yield."""
        state = self.state()  # By a read first, since standing by must not hold up the writer.
        must_ask = as_server and not state.by_server and not state.is_wanted
        if (state.is_held and not must_ask) or (state.is_wanted and not as_server):
            return None
        with self._database.writing() as connection:
            self._database.get_past_frozen_writers(connection, lease)
            now = self._database.now()
            if as_server:
                connection.execute(sa.update(lease).values(wanted_until=now + _WANTED_SECONDS))
            taken = sa.update(lease).where(lease.c.expires_at <= now).returning(lease.c.term)
            taken = taken.values(term=lease.c.term + 1, expires_at=now + LEASE_SECONDS)
            term: int | None = connection.scalar(
                taken.values(holder=holder, by_server=as_server, pause="", idle="It is starting.")
            )
            return term

    def prove(self, connection: sa.Connection, term: int, pause: str = "", idle: str = "") -> None:
        """Renew the lease within a transaction.

        The row stays locked until the commit, so no successor can start before it: whatever
        the transaction writes, it writes as the holder.
        """
        renewed = connection.execute(self._renewal, {"held": term, "pause": pause, "idle": idle})
        if not renewed.rowcount:
            raise SupersededError(f"term {term} is over")

    def pause(self, term: int, reason: str) -> None:
        with self._database.writing() as connection:
            self.prove(connection, term, reason)

    def release(self, holder: str) -> None:
        self._database.write(sa.update(lease).filter_by(holder=holder).values(expires_at=0))
