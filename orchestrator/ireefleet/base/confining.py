"""What `serve` and `node` check before they run other people's jobs on this machine."""

import os
from pathlib import Path

from ireefleet.base.settings import Settings
from ireefleet_jobs.base.confinement import ConfinementMode
from ireefleet_jobs.base.errors import RequestError
from ireefleet_workers.children.protection import require_confinable


def require_confinement(settings: Settings) -> None:
    """Raise unless children will be confined as the settings say, or the settings say `off`."""
    if settings.confine is ConfinementMode.OFF:
        return
    require_confinable()
    for path in settings.grants.paths:
        if not os.access(path, os.F_OK):
            raise RequestError(f"--allow names {path}, which does not exist. Make it, or drop it.")
        if Path(path).resolve().is_relative_to(settings.home.resolve()):
            raise RequestError(
                f"--allow names {path}, but the fleet's home holds its secrets and everyone's "
                "jobs. Keep what jobs may use in another folder."
            )
