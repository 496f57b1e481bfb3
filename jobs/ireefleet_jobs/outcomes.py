"""The steps of the work, and the ways in which each can end."""

from enum import StrEnum

from ireefleet_jobs.value import Value


class Step(StrEnum):
    INSTALL = "install"
    IMPORT = "import"
    REFERENCE = "reference"
    LOWER = "lower"
    """The compiler's input phase, done once for several targets."""
    COMPILE = "compile"
    REPRODUCE = "reproduce"
    """A second call of a compiler that crashed, for MLIR's own reproducer."""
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
    cause: str = ""
    """What it shares with failures like it, where the message alone would not tell."""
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

    @property
    def ends_the_attempt(self) -> bool:
        """It came from outside the work, so a step must not go on without the part that failed."""
        return self.from_outside or self.outcome is Outcome.CANCELLED


def is_failure(outcome: str) -> bool:
    """Whether it is a verdict against the program."""
    return outcome not in FINE and outcome not in NO_VERDICT
