"""Reach a cluster: its head's address, its shared secret, and the ports that Ray may use."""

import os
import re
import socket
from pathlib import Path
from typing import Any

from ireefleet.base.settings import Settings
from ireefleet_jobs.base.errors import RequestError

HEAD_PORT = 6379
_SERVICES = (
    *("node_manager_port", "object_manager_port", "runtime_env_agent_port"),
    *("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port"),
)
_FEWEST = 50
"""The services, and Ray's workers: one for the agent, and one for each GPU that it holds."""


def head_address(text: str) -> str:
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", text.strip())
    if not match or text == "auto" or int(match[2] or 1) > 65535:
        raise RequestError(f"{text!r} is not a head's address. Write it like 10.0.0.5:{HEAD_PORT}.")
    return f"{match[1]}:{match[2] or HEAD_PORT}"


def why_unreachable(address: str) -> str:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except OSError as error:
        return f"The head at {address} cannot be reached: {error.strerror or error}."
    return ""


def choose_ray_token(settings: Settings, given: Path | None) -> None:
    """Point Ray at a token: the one given, else its own variables', else the one in our home."""
    has_own = "RAY_AUTH_TOKEN" in os.environ or "RAY_AUTH_TOKEN_PATH" in os.environ
    if not given and (has_own or os.environ.get("RAY_AUTH_MODE") == "disabled"):
        return
    places = [given] if given else [settings.ray_token_file, Path("~/.ray/auth_token").expanduser()]
    if not (found := next((path for path in places if os.access(path, os.R_OK)), None)):
        raise RequestError(
            f"Ray's token is needed, and {places[0]} cannot be read. Copy the head's ray-token "
            "file there, or set RAY_AUTH_TOKEN; for a cluster with none, RAY_AUTH_MODE=disabled."
        )
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(found.absolute())


def is_token_refused(error: Exception) -> bool:
    return "Authentication" in type(error).__name__ or "token" in _first_line(error).lower()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300]


def explain_refusal(address: str, error: Exception) -> str:
    if is_token_refused(error):
        return f"The head at {address} refuses this Ray token. Copy the head's ray-token file here."
    return f"Ray cannot join {address}: {_first_line(error)}"


def port_range(text: str, head_port: int | None = None) -> range:
    """Read `FIRST-LAST`, and check that this machine has the first few ports free."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*[-:]\s*(\d{1,5})\s*", text, re.ASCII)
    ports = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    if len(ports) < _FEWEST or ports[0] < 1024 or ports[-1] > 65535:
        raise RequestError(
            f"--ray-ports {text!r} is not a range of {_FEWEST} or more ports between 1024 and "
            "65535. Write it like 20000-20099."
        )
    if head_port in ports:
        raise RequestError(f"--ray-ports {text} holds port {head_port}. Choose one without it.")
    for port in ports[: len(_SERVICES)]:
        try:
            socket.create_server(("", port)).close()
        except OSError as error:
            raise RequestError(
                f"Port {port} of --ray-ports cannot be used: {error.strerror}. Give each node and "
                "server of one machine a range of its own."
            ) from None
    return ports


def ray_parameters(ports: range | None) -> dict[str, Any]:
    if ports is None:
        return {}
    workers = {"min_worker_port": ports[len(_SERVICES)], "max_worker_port": ports[-1]}
    return dict(zip(_SERVICES, ports, strict=False)) | workers
