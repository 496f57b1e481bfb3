"""What a scheduler tells an agent as it starts it."""

from dataclasses import dataclass

ATTACH_VARIABLE = "IREEFLEET_ATTACH"


@dataclass(frozen=True)
class AgentSettings:
    folder: str
    """A relative one lies in the node's own home."""
    confine: str
    """The scheduler's choice, which the node's own replaces."""
    private: tuple[str, ...]
    """The places of the scheduler's store and keys, which children must not reach."""
    name: str = ""
    most_slots: int | None = None
    attach: str = ""
    """The file of attached devices, for a node that the scheduler has started itself."""
    grants: str = ""
    """What the scheduler allows children besides the default. The node's own list replaces it."""
