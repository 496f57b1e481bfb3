"""`ireefleet node`: keep this machine in a cluster, as its head or as a further node."""

import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ireefleet.base.confining import require_confinement
from ireefleet.base.logs import configure_logs
from ireefleet.base.processes import SupervisedProcess, locks_setting
from ireefleet.base.settings import Settings, write_secret
from ireefleet.executors.ray.access import HEAD_PORT, choose_ray_token, head_address, port_range
from ireefleet.executors.ray.node_process import REFUSED
from ireefleet_jobs.base import confinement
from ireefleet_jobs.base.errors import RequestError, UnavailableError
from ireefleet_jobs.planning.matching import PROBED_FACTS
from ireefleet_workers.base.privacy import make_home
from ireefleet_workers.base.resources import usable_cores
from ireefleet_workers.node.settings import ATTACH_VARIABLE

log = logging.getLogger("ireefleet.node")

RUNS_TASKS = "ireefleet/runs-tasks"
"""The label without which a head is given no tasks."""
_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"  # What Ray takes in a label.


def keep_node(
    settings: Settings,
    *,
    join: str | None,
    host: str | None,
    port: int | None,
    name: str | None,
    labels: Sequence[str],
    slots: str | None,
    ports: str | None,
    token_file: Path | None,
) -> None:
    """Keep this machine in a cluster until SIGTERM or Ctrl-C."""
    if name and not re.fullmatch(_WORD, name, re.ASCII):
        raise RequestError("--name takes up to 63 letters, digits, dots, dashes and underscores.")
    cpus = _slots(slots or ("100%" if join else "0"))
    if cpus:
        require_confinement(settings)
    given: dict[str, Any] = {"host": host, "labels": _labels(labels), "num_cpus": cpus}
    fixed = port_range(ports, None if join else port or HEAD_PORT) if ports else None
    given["ports"] = fixed and (fixed.start, fixed.stop)
    given["join"] = join and head_address(join)
    try:
        make_home(settings.home)
        if not join and not settings.ray_token_file.exists():
            write_secret(settings.ray_token_file, secrets.token_hex(32))
        socket.create_server((host or "", 0 if join else port or HEAD_PORT)).close()
    except OSError as error:
        raise RequestError(f"Cannot start: {error}. Check --home, --host and --port.") from None
    choose_ray_token(settings, token_file)
    if not join:
        given["gcs_server_port"] = port or HEAD_PORT
        given["labels"] |= {RUNS_TASKS: "true"} if cpus else {}
    environment = {
        "IREEFLEET_HOME": str(settings.home),
        "IREEFLEET_NODE_NAME": name or os.environ.get("IREEFLEET_NODE_NAME", ""),
        confinement.VARIABLE: settings.confine or "",
        confinement.GRANTS_VARIABLE: str(settings.grants),
        ATTACH_VARIABLE: str(settings.attach or ""),
        **locks_setting(),
    }
    configure_logs(verbose=True)
    with suppress(KeyboardInterrupt):
        while _one_life(given, environment):
            time.sleep(1)
        raise RequestError("The node cannot start. The line above says why.")


def _one_life(given: dict[str, Any], environment: dict[str, str]) -> bool:
    """Whether another is worth trying."""
    try:
        process = SupervisedProcess(
            "ireefleet.executors.ray.node_process", given, None, environment
        )
    except UnavailableError as error:
        log.error("%s", error)
        return True
    try:
        while process.status is None:
            time.sleep(0.2)
    finally:
        process.end(5)
    return process.status != REFUSED


def _slots(text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,6})\s*(%?)\s*", text, re.ASCII)):
        raise RequestError(f"--slots {text}: give a number, or a share of the cores such as 50%.")
    number = int(match[1])
    return max(1, usable_cores() * number // 100) if match[2] and number else number


def _labels(texts: Sequence[str]) -> dict[str, str]:
    labels = dict(text.partition("=")[::2] for text in texts)
    for key, value in labels.items():
        if not all(re.fullmatch(_WORD, word, re.ASCII) for word in (key, value)):
            raise RequestError(f"--label {key}={value}: write it like pool=lab, in plain words.")
        if key in PROBED_FACTS:
            raise RequestError(f"--label {key}: the probe finds that out itself. Take another key.")
    return labels
