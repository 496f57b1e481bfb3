"""The store records where its large artifacts lie, so that no process looks in another place."""

import sqlalchemy as sa

from ireefleet.settings import Settings
from ireefleet.store.database import Database
from ireefleet.store.schema import artifacts, properties
from ireefleet.store.shelves import Shelf, shelf_at
from ireefleet_jobs.errors import UnavailableError

_MARK = "ireefleet-artifacts"
"""A file that tells the artifacts' place from an empty mount point or a mistyped bucket."""


def open_shelf(database: Database, settings: Settings) -> Shelf:
    """The recorded place. Another that is asked for replaces it, if the artifacts are there."""
    query = sa.select(properties.c.value).filter_by(name="artifacts")
    with database.reading() as connection:
        recorded = connection.scalar(query)
    if recorded is not None and settings.artifacts in (None, recorded):
        return shelf_at(recorded, settings.home)

    # Several homes may share a database that is not inside one of them.
    location = settings.artifacts or (str(settings.home / "artifacts") if settings.db else "")
    require_usable(database, shelf_at(location, settings.home))
    with database.writing() as connection:
        if recorded is not None:
            connection.execute(sa.delete(properties).filter_by(name="artifacts"))
        connection.execute(
            database.insert_new(properties), {"name": "artifacts", "value": location}
        )
        return shelf_at(connection.execute(query).scalar_one(), settings.home)


def require_usable(database: Database, shelf: Shelf) -> None:
    try:
        shelf.entry(_MARK)
    except FileNotFoundError:
        with database.reading() as connection:
            if connection.scalar(sa.select(sa.exists().where(artifacts.c.data.is_(None)))):
                raise UnavailableError(
                    f"This store's artifacts are not in {shelf.location}. Mount or restore them "
                    "there, or give their place with --artifacts. To go on without them, make an "
                    f"empty file called {_MARK} there."
                ) from None
        with shelf.staged_file() as path:
            try:
                shelf.put(_MARK, path)
            except FileNotFoundError:
                raise UnavailableError(f"{shelf.location} does not exist. Create it.") from None
