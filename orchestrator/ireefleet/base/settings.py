"""Where a fleet keeps its state."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from ireefleet_jobs.base import confinement
from ireefleet_jobs.base.confinement import ConfinementMode, Grants
from ireefleet_jobs.base.errors import RequestError, suggest
from ireefleet_workers.node.settings import ATTACH_VARIABLE

EXECUTORS = {
    "local": "ireefleet.executors.local:LocalExecutor",
    "ray": "ireefleet.executors.ray.executor:RayExecutor",
}
"""Each is a subclass of `Executor`. Only the one in use is imported."""


@dataclass(frozen=True)
class Settings:
    home: Path
    db: str | None = field(default=None, repr=False)
    """A SQLAlchemy URL. None means SQLite in the home."""
    artifacts: str | None = None
    """A folder or `s3://BUCKET/PREFIX` for large artifacts. None means where the store says."""
    confine: ConfinementMode | None = None
    """None means that a server confines by default, and an embedded fleet not at all."""
    executor: str | None = None
    """None means `ray` for a server, and `local` for an embedded fleet."""
    attach: Path | None = None
    """The file of the boards and emulators that this machine's node has."""
    grants: Grants = field(default_factory=Grants)
    """What confined children may do besides the default."""

    @staticmethod
    def resolve(
        home: str | os.PathLike[str] | None = None,
        db: str | None = None,
        artifacts: str | None = None,
        executor: str | None = None,
        attach: str | os.PathLike[str] | None = None,
    ) -> "Settings":
        """What is given, else the environment, else the defaults."""
        home = home or os.environ.get("IREEFLEET_HOME") or platformdirs.user_data_dir("ireefleet")
        artifacts = artifacts or os.environ.get("IREEFLEET_ARTIFACTS")
        if artifacts and "://" not in artifacts:
            artifacts = str(Path(artifacts).expanduser().absolute())
        db = db or os.environ.get("IREEFLEET_DB")
        confine = ConfinementMode.named(os.environ.get(confinement.VARIABLE))
        executor = _executor_named(executor or os.environ.get("IREEFLEET_EXECUTOR"))
        attach = attach or os.environ.get(ATTACH_VARIABLE)
        return Settings(
            Path(home).expanduser().absolute(),
            db,
            artifacts,
            confine,
            executor,
            _checked_attach_file(Path(attach).expanduser()) if attach else None,
            Grants.parse(os.environ.get(confinement.GRANTS_VARIABLE, "")),
        )

    @property
    def admin_token_file(self) -> Path:
        return self.home / "admin-token"

    @property
    def ray_token_file(self) -> Path:
        return self.home / "ray-token"

    @property
    def scheduler_log(self) -> Path:
        return self.home / "scheduler.log"

    @property
    def node_folder(self) -> Path:
        return self.home / "node"


def _checked_attach_file(path: Path) -> Path:
    """Here, where a mistake in it can be shown. The node's agent reads it again."""
    from ireefleet_jobs.spec.attachments import read_attachments

    read_attachments(path)
    return path.absolute()


def _executor_named(word: str | None) -> str | None:
    if word and word.strip().lower() not in EXECUTORS:
        advice = suggest(word.strip(), EXECUTORS)
        raise RequestError(f"{word!r} is not a value of --executor or IREEFLEET_EXECUTOR. {advice}")
    return word.strip().lower() if word else None


def write_secret(path: Path, secret: str) -> None:
    """A new file that only its owner can read."""
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{secret}\n")
