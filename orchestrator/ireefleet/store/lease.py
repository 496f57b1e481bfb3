"""The right to run the queue. Each new holder gets a higher term, which its writes must prove."""

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import lease

LEASE_SECONDS = 10.0


class SupersededError(Exception):
    """Another scheduler has taken the lease, or another attempt the task."""


class Leases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def acquire(self, holder: str) -> int | None:
        """The new term, if the lease was free."""
        with self._database.reading() as connection:  # Standing by must not hold up the writer.
            if not connection.scalar(sa.select(lease.c.expires_at <= self._database.now())):
                return None
        with self._database.writing() as connection:
            now = self._database.now()
            taken = sa.update(lease).where(lease.c.expires_at <= now)
            values = {"term": lease.c.term + 1, "holder": holder, "expires_at": now + LEASE_SECONDS}
            term: int | None = connection.scalar(taken.values(values).returning(lease.c.term))
            return term

    def prove(self, connection: sa.Connection, term: int) -> None:
        """Renew the lease within a transaction.

        The row stays locked until the commit, so no successor can start before it: whatever
        the transaction writes, it writes as the holder.
        """
        renewal = sa.update(lease).filter_by(term=term)
        expires_at = self._database.now() + LEASE_SECONDS
        if not connection.execute(renewal.values(expires_at=expires_at)).rowcount:
            raise SupersededError(f"term {term} is over")

    def release(self, holder: str) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.update(lease).filter_by(holder=holder).values(expires_at=0))
