"""Starting Ray so that it contacts nobody: a private one, a cluster's node, or a cluster's driver.

Call these before anything imports Ray, from a thread that lives as long as the process.
"""

import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ireefleet.executors.ray.access import ray_parameters
from ireefleet_jobs.base.errors import UnavailableError

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder and build an environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Workers and their children would run at nice 15, which spoils timing.
    "RAY_worker_niceness": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    # On a machine that is short of memory, whoever uses it, Ray would kill the agent with all its
    # tasks. The watchdog holds each task to its own limit.
    "RAY_memory_monitor_refresh_ms": "0",
}
_QUICK_DETECTION = {
    # By default, a frozen node is noticed after 64 s, and a lost head after 60 s.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "2000",
    "RAY_health_check_failure_threshold": "3",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "15",
}
_AGENTS = ("dashboard_agent", "runtime_env_agent")
_QUIET = {"log_to_driver": False, "logging_level": "ERROR"}
_OBJECT_STORE = 128 << 20
"""Only chunks of artifacts pass through it. The default takes 30% of the memory."""


def start_embedded_ray(folder: Path) -> None:
    """A private Ray that listens on loopback only."""
    os.environ.update(
        # Despite its name, this is what binds to loopback and skips address discovery on Linux.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        # Without a token of its own, Ray writes one to the user's home.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    ray = _import_ray()
    _do_without_agents(ray)
    node = start_node(
        folder,
        join=None,
        host="127.0.0.1",
        num_cpus=1,  # Ray starts an idle worker for each, and the agent is the only one needed.
        num_gpus=0,
        no_monitor=True,
    )
    ray.init(address=node.gcs_address, _temp_dir=str(folder), **_QUIET)
    refuse_pickles(ray)


def start_node(
    folder: Path,
    *,
    join: str | None,
    host: str | None,
    ports: range | None = None,
    **parameters: Any,
) -> Any:
    """Start a head, or with `join` a further node, and give Ray's handle of its processes."""
    private = _import_ray()._private
    address = join and private.services.canonicalize_bootstrap_address(join)
    ip = host or private.services.get_node_ip_address(address)
    if ports:
        # Ray would start an idle worker for each core, and each takes a port.
        os.environ.update(RAY_enable_worker_prestart="0", RAY_prestart_worker_first_driver="0")
        parameters["no_monitor"] = True  # It only serves an autoscaler, from a port of its own.
    chosen = private.parameter.RayParams(
        gcs_address=address,
        node_ip_address=ip,
        temp_dir=str(folder),
        object_store_memory=_OBJECT_STORE,
        include_dashboard=False,
        include_log_monitor=False,
        **ray_parameters(ports),
        **parameters,
    )
    return private.node.Node(chosen, head=not join, shutdown_at_exit=False)


def join_as_driver(address: str, folder: Path, ports: range | None = None) -> None:
    """A driver needs a node on its own machine, so it brings one that has nothing to offer."""
    detect_faults_quickly()
    node = start_node(folder, join=address, host=None, ports=ports, num_cpus=0, num_gpus=0)
    ray = _import_ray()
    ray.init(address=node.gcs_address, _temp_dir=str(folder), **_QUIET)
    refuse_pickles(ray)


def refuse_pickles(ray: Any) -> None:
    """Ray unpickles whatever a call returns or raises, which would let a node run code here."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError("a node answered with a pickle, which is never loaded")

    def as_text(exception: Any) -> Any:
        lines = exception.formatted_exception_string.strip().splitlines() or ["it failed"]
        return ray.exceptions.RayError(lines[-1])

    ray._private.serialization.SerializationContext._deserialize_pickle5_data = refuse
    ray.exceptions.RayError.from_ray_exception = staticmethod(as_text)


def stop_in_order() -> None:
    """Stop the raylets by SIGTERM, which tells the head, so that no task is blamed for it."""
    raylets = [each for each in _live_children() if _name_of(each) == "raylet"]
    for each in raylets:
        with suppress(psutil.Error):
            each.terminate()
    psutil.wait_procs(raylets, timeout=3)


def detect_faults_quickly() -> None:
    """Have Ray notice lost nodes sooner. A private Ray must not: a busy laptop would look dead."""
    os.environ.update(_QUICK_DETECTION | os.environ)


def require_ray_alive(*, is_head: bool) -> None:
    """Ray itself would take a minute to find that one of its programs has died."""
    essential = {"raylet", "gcs_server"} if is_head else {"raylet"}
    if dead := essential - set(map(_name_of, _live_children())):
        raise UnavailableError(f"Ray has lost its {dead.pop()}.")


def _live_children() -> Iterator[psutil.Process]:
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE:
                yield child


def _name_of(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return process.name()
    return ""


def _do_without_agents(ray: Any) -> None:
    """Ray's two agents take seconds to start, for a dashboard and environments that we never use.

    The raylet only wants a process for each, which ends with it, and a note of their ports.
    """
    services = ray._private.services
    python_for = services._build_python_executable_command_memory_profileable
    services._build_python_executable_command_memory_profileable = lambda part, folder: (
        ["sh", "-c", "exec cat >/dev/null"] if part in _AGENTS else python_for(part, folder)
    )
    start_raylet = ray._private.node.Node.start_raylet

    def note_ports_and_start(node: Any, *arguments: Any, **options: Any) -> None:
        for name in (*_AGENTS, "dashboard_agent_listen", "metrics_agent", "metrics_export"):
            ray._raylet.persist_port(node._session_dir, node._node_id, f"{name}_port", -1)
        start_raylet(node, *arguments, **options)

    ray._private.node.Node.start_raylet = note_ports_and_start


def _import_ray() -> Any:
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.update(_ENVIRONMENT)
    if (visible := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        # Ray refuses that mask alone, as Slurm sets it. HIP counts from 0 among what it leaves.
        places = range(len(visible.split(",")) if visible else 0)
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, places)))
    import ray
    from ray._private.node import Node

    # The API server asks three cloud metadata addresses where it runs, and no setting stops it.
    # It is also what sends usage reports.
    Node.start_api_server = lambda *_, **__: None
    return ray
