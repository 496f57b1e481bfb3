"""How the scheduler calls a node's `Endpoint`, whether through Ray or in its own process."""

from typing import Any, Protocol


class AgentError(Exception):
    """A call failed. The text says why, in words that can follow "because"."""


class AgentLostError(AgentError):
    """No later call will work either."""


class AgentHandle(Protocol):
    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any: ...

    def tell(self, method: str, *arguments: object) -> None:
        """As `call`, but it neither waits nor fails."""

    def kill(self) -> None: ...


def reason_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
