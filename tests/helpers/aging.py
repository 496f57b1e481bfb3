"""Make a store older, so that a year of nightlies takes minutes."""

import sqlalchemy as sa

from ireefleet.store import schema

DAY = 86400


def age(store, days):
    """Moves back each time that retention goes by."""
    columns = {
        schema.jobs: ("submitted_at", "finished_at"),
        schema.artifacts: ("created_at",),
        schema.artifact_holds: ("until",),
        schema.device_events: ("at",),
    }
    with store.database.writing() as connection:
        for table, names in columns.items():
            connection.execute(sa.update(table).values({n: table.c[n] - days * DAY for n in names}))


def row_counts(store):
    with store.database.reading() as connection:
        return {
            table.name: connection.scalar(sa.select(sa.func.count()).select_from(table))
            for table in schema.metadata.sorted_tables
        }
