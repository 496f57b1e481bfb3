"""Run by Alembic, on the connection of `Database.open`, which holds the migration lock."""

from alembic import context

from ireefleet.store.definitions import derive_setups
from ireefleet.store.schema import REVISION

connection = context.config.attributes["connection"]
context.configure(connection=connection, transactional_ddl=True)
context.run_migrations()
if context.get_context().get_current_revision() == REVISION:
    derive_setups(connection)
