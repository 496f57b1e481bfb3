"""A private Ray on this machine, which listens on loopback only and contacts nobody."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import psutil


def start_embedded_ray(folder: Path) -> None:
    """Call it before anything imports Ray, from a thread that lives as long as the process."""
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(
        RAY_USAGE_STATS_ENABLED="0",
        # Despite its name, this is what binds to loopback and skips address discovery on Linux.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Under `uv run`, Ray would upload the working folder and build an environment from it.
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
        # Workers and their children would run at nice 15, which spoils timing.
        RAY_worker_niceness="0",
        # Without a token of its own, Ray writes one to the user's home.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO="0",
    )
    import ray
    from ray._private.node import Node

    # The API server asks three cloud metadata addresses where it runs, and no setting stops it.
    Node.start_api_server = lambda *_, **__: None
    ray.init(
        address="local",  # Without it, Ray joins whichever cluster ran here last.
        num_cpus=1,  # Ray starts an idle worker for each, and the agent is the only one needed.
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
        object_store_memory=256 << 20,
        _temp_dir=str(folder),
    )


def require_ray_alive() -> None:
    """Ray itself would take a minute to find that its head has died."""
    alive = set()
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                alive.add(child.name())
    if dead := {"gcs_server", "raylet"} - alive:
        raise RuntimeError(f"its {dead.pop()} died")
