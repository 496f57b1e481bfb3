"""Where a fleet keeps its state."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs


@dataclass(frozen=True)
class Settings:
    home: Path
    db: str | None = None
    """A SQLAlchemy URL. None means SQLite in the home."""

    @staticmethod
    def resolve(home: str | os.PathLike[str] | None = None, db: str | None = None) -> "Settings":
        """What is given, else the environment, else the defaults."""
        home = home or os.environ.get("IREEFLEET_HOME") or platformdirs.user_data_dir("ireefleet")
        return Settings(Path(home).expanduser().absolute(), db or os.environ.get("IREEFLEET_DB"))
