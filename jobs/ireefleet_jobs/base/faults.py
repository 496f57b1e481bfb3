"""Whose fault a failure is, and all that follows from that. `POLICIES` is the one table."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any

from pydantic import model_validator

from ireefleet_jobs.base.outcomes import Outcome
from ireefleet_jobs.base.value import Value


class Owner(StrEnum):
    """Who has to act on a failure."""

    PROGRAM = "program"
    """What was submitted: the model, its cases and flags, and IREE's handling of them."""
    DEVICE = "device"
    NODE = "node"
    IREEFLEET = "ireefleet"


class Fault(StrEnum):
    """The code of a failure. `docs/faults.md` describes each."""

    DIAGNOSTIC = "diagnostic"
    REFUSED = "refused"
    BAD_SOURCE = "bad_source"
    WRONG_OUTPUT = "wrong_output"
    DISAGREEMENT = "disagreement"
    OVER_LIMIT = "over_limit"
    CRASH = "crash"
    TIME_LIMIT = "time_limit"
    MEMORY_LIMIT = "memory_limit"
    MEMORY_REFUSED = "memory_refused"

    FAILS_ONLY_HERE = "fails_only_here"
    NO_DEVICE = "no_device"
    DEVICE_ERROR = "device_error"
    DEVICE_GONE = "device_gone"

    NO_NODE = "no_node"
    KILLED = "killed"
    NODE_ERROR = "node_error"
    NODE_LOST = "node_lost"
    NODE_STOPPED = "node_stopped"
    NODE_UNSOUND = "node_unsound"
    NODES_GONE = "nodes_gone"

    STORE_AWAY = "store_away"
    UPLOAD_DAMAGED = "upload_damaged"
    UNSUPPORTED = "unsupported"
    INTERNAL = "internal"
    CANCELLED = "cancelled"


class Retry(Enum):
    NEVER = auto()
    ALONE = auto()
    """Once more, with its GPU, or else its node, to itself."""
    COUNTED = auto()
    """Elsewhere first. The task may be the cause, so this can count against its tries."""
    FREE = auto()
    """The task is known not to be the cause."""


@dataclass(frozen=True)
class Policy:
    owner: Owner
    outcome: Outcome | None
    """None where the failure keeps the outcome that it was first seen with."""
    retry: Retry = Retry.NEVER
    is_cached: bool = False

    @property
    def satisfies_xfail(self) -> bool:
        return self.owner is Owner.PROGRAM

    @property
    def checks_the_device(self) -> bool:
        """A faulty device looks like a faulty program, until the known-good suite has run."""
        return self.owner is Owner.PROGRAM


POLICIES = {
    Fault.DIAGNOSTIC: Policy(Owner.PROGRAM, Outcome.ERROR, is_cached=True),
    Fault.REFUSED: Policy(Owner.PROGRAM, Outcome.ERROR),
    Fault.BAD_SOURCE: Policy(Owner.PROGRAM, Outcome.ERROR),
    Fault.WRONG_OUTPUT: Policy(Owner.PROGRAM, Outcome.MISMATCH),
    Fault.DISAGREEMENT: Policy(Owner.PROGRAM, Outcome.DISAGREED),
    Fault.OVER_LIMIT: Policy(Owner.PROGRAM, Outcome.OVER_LIMIT),
    Fault.CRASH: Policy(Owner.PROGRAM, Outcome.CRASH),
    Fault.TIME_LIMIT: Policy(Owner.PROGRAM, Outcome.TIMEOUT),
    Fault.MEMORY_LIMIT: Policy(Owner.PROGRAM, Outcome.OUT_OF_MEMORY),
    Fault.MEMORY_REFUSED: Policy(Owner.PROGRAM, Outcome.OUT_OF_MEMORY, Retry.ALONE),
    Fault.FAILS_ONLY_HERE: Policy(Owner.DEVICE, None),
    Fault.NO_DEVICE: Policy(Owner.DEVICE, Outcome.UNPLACEABLE),
    Fault.DEVICE_ERROR: Policy(Owner.DEVICE, Outcome.LOST, Retry.COUNTED),
    Fault.DEVICE_GONE: Policy(Owner.DEVICE, Outcome.LOST),
    Fault.NO_NODE: Policy(Owner.NODE, Outcome.UNPLACEABLE),
    Fault.KILLED: Policy(Owner.NODE, Outcome.LOST, Retry.COUNTED),
    Fault.NODE_ERROR: Policy(Owner.NODE, Outcome.LOST, Retry.COUNTED),
    Fault.NODE_LOST: Policy(Owner.NODE, Outcome.LOST, Retry.COUNTED),
    Fault.NODE_STOPPED: Policy(Owner.NODE, Outcome.LOST, Retry.FREE),
    Fault.NODE_UNSOUND: Policy(Owner.NODE, Outcome.LOST, Retry.FREE),
    Fault.NODES_GONE: Policy(Owner.NODE, Outcome.LOST),
    Fault.STORE_AWAY: Policy(Owner.IREEFLEET, Outcome.LOST, Retry.FREE),
    Fault.UPLOAD_DAMAGED: Policy(Owner.IREEFLEET, Outcome.LOST),
    Fault.UNSUPPORTED: Policy(Owner.IREEFLEET, Outcome.UNPLACEABLE),
    Fault.INTERNAL: Policy(Owner.IREEFLEET, Outcome.INTERNAL_ERROR),
    Fault.CANCELLED: Policy(Owner.IREEFLEET, Outcome.CANCELLED),
}

_CODES_OF_FORMAT_1 = {
    Outcome.ERROR: Fault.REFUSED,
    Outcome.MISMATCH: Fault.WRONG_OUTPUT,
    Outcome.CRASH: Fault.CRASH,
    Outcome.TIMEOUT: Fault.TIME_LIMIT,
    Outcome.OUT_OF_MEMORY: Fault.MEMORY_LIMIT,
    Outcome.UNPLACEABLE: Fault.NO_DEVICE,
    Outcome.LOST: Fault.NODE_LOST,
    Outcome.CANCELLED: Fault.CANCELLED,
}


class Failure(Value):
    """Why a task did not give what it was asked for."""

    code: Fault
    outcome: Outcome
    message: str
    cause: str = ""
    """What it shares with failures like it, where the message alone would not tell."""
    compiler_pass: str = ""
    """In which the compiler died by a signal. With damaged memory, only that stays the same."""
    in_used_child: bool = False
    """Seen in a process that had run other work, which may be what broke it."""

    @staticmethod
    def of(code: Fault, message: str, cause: str = "") -> "Failure":
        outcome = POLICIES[code].outcome
        assert outcome
        return Failure(code=code, outcome=outcome, message=message, cause=cause)

    @staticmethod
    def internal(what: str) -> "Failure":
        """An exception in our own code, whose traceback belongs in the attempt's log."""
        return Failure.of(
            Fault.INTERNAL,
            f"ireefleet itself failed: {what.removesuffix('.')}. This says nothing about the "
            "program. Please report it, with the traceback from `ireefleet logs`.",
        )

    @property
    def policy(self) -> Policy:
        return POLICIES[self.code]

    @property
    def is_programs(self) -> bool:
        """Any other failure ends its step, which must not go on without the part that failed."""
        return self.policy.owner is Owner.PROGRAM

    @model_validator(mode="before")
    @classmethod
    def _with_code(cls, values: Any) -> Any:
        """Answers that format 1 stored have none."""
        if isinstance(values, dict) and "code" not in values:
            code = _CODES_OF_FORMAT_1[values["outcome"]]
            if values.get("from_outside"):
                return values | {"code": Fault.NODE_LOST, "outcome": Outcome.LOST}
            return values | {"code": code}
        return values
