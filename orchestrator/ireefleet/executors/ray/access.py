"""How to reach a cluster: its head's address, and Ray's token."""

import os
import re
import socket
from pathlib import Path

from ireefleet.base.settings import Settings
from ireefleet_jobs.base.errors import RequestError

HEAD_PORT = 6379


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
