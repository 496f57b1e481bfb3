"""The toolchains that users have registered."""

import sqlalchemy as sa

from ireefleet.store.database import StorePart
from ireefleet.store.schema import artifacts, toolchains
from ireefleet_jobs.base.errors import MissingFilesError
from ireefleet_jobs.iree.toolchains import RegisteredToolchain


def read_toolchains(connection: sa.Connection) -> list[RegisteredToolchain]:
    bodies = connection.scalars(sa.select(toolchains.c.body).order_by(toolchains.c.name))
    return [RegisteredToolchain.model_validate_json(body) for body in bodies]


class Toolchains(StorePart):
    def all(self) -> list[RegisteredToolchain]:
        with self._database.reading() as connection:
            return read_toolchains(connection)

    def put(self, toolchain: RegisteredToolchain) -> None:
        """Jobs that were submitted before keep the files that they were given."""
        digests = toolchain.digests
        stored = sa.select(sa.func.count()).where(artifacts.c.digest.in_(digests))
        with self._database.writing() as connection:
            self._database.lock_artifacts(connection)
            if connection.scalar(stored) != len(digests):
                raise MissingFilesError("The store lacks the toolchain's files. Upload them first.")
            row = {"name": toolchain.name, "body": toolchain.model_dump_json()}
            connection.execute(self._database.insert_or_replace(toolchains), row)

    def remove(self, name: str) -> None:
        self._database.write(sa.delete(toolchains).filter_by(name=name))
