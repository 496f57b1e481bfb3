"""The truth about every job. All SQL lives here, behind operations named for what they do."""

from dataclasses import dataclass

from ireefleet.settings import Settings
from ireefleet.store.artifacts import Artifacts
from ireefleet.store.database import Database
from ireefleet.store.jobs import Jobs
from ireefleet.store.lease import Leases
from ireefleet.store.records import Records


@dataclass(frozen=True)
class Store:
    database: Database
    artifacts: Artifacts
    jobs: Jobs
    records: Records
    leases: Leases

    @staticmethod
    def open(settings: Settings) -> "Store":
        """Create the store or bring it up to date, as needed."""
        database = Database.open(settings)
        artifacts = Artifacts(database, settings.home / "artifacts")
        return Store(database, artifacts, Jobs(database), Records(database), Leases(database))

    def close(self) -> None:
        self.database.engine.dispose()
