"""The store records where its large artifacts lie, so that no process looks in another place."""

import sqlalchemy as sa

from ireefleet.base.settings import Settings
from ireefleet.store.blob_stores import BlobStore, blob_store_at
from ireefleet.store.database import Database
from ireefleet.store.schema import artifacts, properties
from ireefleet_jobs.base.errors import UnavailableError

_MARK = "ireefleet-artifacts"
"""A file that tells the artifacts' place from an empty mount point or a mistyped bucket."""


def open_blob_store(database: Database, settings: Settings) -> BlobStore:
    """The recorded place. Another that is asked for replaces it, if the artifacts are there."""
    query = sa.select(properties.c.value).filter_by(name="artifacts")
    with database.reading() as connection:
        recorded = connection.scalar(query)
    if recorded is not None and settings.artifacts in (None, recorded):
        return blob_store_at(recorded, settings.home)

    # Several homes may share a database that is not inside one of them.
    location = settings.artifacts or (str(settings.home / "artifacts") if settings.db else "")
    require_usable(database, blob_store_at(location, settings.home))
    with database.writing() as connection:
        if recorded is not None:
            connection.execute(sa.delete(properties).filter_by(name="artifacts"))
        connection.execute(
            database.insert_new(properties), {"name": "artifacts", "value": location}
        )
        return blob_store_at(connection.execute(query).scalar_one(), settings.home)


def require_usable(database: Database, blob_store: BlobStore) -> None:
    try:
        blob_store.entry(_MARK)
    except FileNotFoundError:
        with database.reading() as connection:
            if connection.scalar(sa.select(sa.exists().where(artifacts.c.data.is_(None)))):
                raise UnavailableError(
                    f"This store's artifacts are not in {blob_store.location}. Mount or restore "
                    "them there, or give their place with --artifacts. To go on without them, make "
                    f"an empty file called {_MARK} there."
                ) from None
        with blob_store.staged_file() as path:
            try:
                blob_store.put(_MARK, path)
            except FileNotFoundError:
                raise UnavailableError(
                    f"{blob_store.location} does not exist. Create it."
                ) from None
