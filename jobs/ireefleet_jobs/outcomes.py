"""The steps of the work, and the ways in which each can end."""

from enum import StrEnum

from ireefleet_jobs.value import Value


class Step(StrEnum):
    IMPORT = "import"
    REFERENCE = "reference"
    COMPILE = "compile"
    VERIFY = "verify"
    COMPARE = "compare"
    BENCHMARK = "benchmark"


class Outcome(StrEnum):
    PASSED = "passed"
    RAN = "ran"
    COMPILED = "compiled"
    IMPORTED = "imported"
    SKIPPED = "skipped"
    MISMATCH = "mismatch"
    DISAGREED = "disagreed"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    UNPLACEABLE = "unplaceable"
    LOST = "lost"
    CANCELLED = "cancelled"


FINE = frozenset({Outcome.PASSED, Outcome.RAN, Outcome.COMPILED, Outcome.IMPORTED, Outcome.SKIPPED})
FLEET_FAULTS = frozenset({Outcome.UNPLACEABLE, Outcome.LOST})
NO_VERDICT = FLEET_FAULTS | {Outcome.CANCELLED}
"""Outcomes that say nothing about the program, and so are never expected."""


class Failure(Value):
    """Why a task did not give what it was asked for, and what that implies for another try."""

    outcome: Outcome
    message: str
    repeatable: bool = False
    """A tool's diagnostic, which the same request would get again: it may be cached."""
    in_used_child: bool = False
    """Seen in a process that had run other work, which may be what broke it."""
    from_outside: bool = False
    """The node or the child was taken away by something other than the program."""
    is_outage: bool = False
    """The store is away or full. All work pauses, and the attempt does not count."""
    is_full: bool = False
    """The node's disk is full. It rests for a while, and the attempt does not count."""
