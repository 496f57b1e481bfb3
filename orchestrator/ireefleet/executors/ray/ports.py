"""The TCP ports that a node of Ray's listens on, fixed so that a firewall can let them through."""

import re
import socket
from typing import Any

from ireefleet_jobs.base.errors import RequestError

_SERVICES = (
    *("node_manager_port", "object_manager_port", "runtime_env_agent_port"),
    *("dashboard_agent_listen_port", "metrics_agent_port", "metrics_export_port"),
)
_FEWEST = 50
"""The services, and Ray's workers: one for the agent, and one for each GPU that it holds."""


def port_range(text: str, head_port: int | None = None) -> range:
    """From `FIRST-LAST`, once this machine is seen to have the first few free."""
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
