"""The errors that users meet. Each message says what is wrong and what to do next."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

Place = tuple[str | int, ...]
"""A path of keys and indices into a job spec."""


class InputError(ValueError):
    """What a user gave cannot be used. Any other `ValueError` of ours is a bug, and not theirs."""


class FleetError(Exception):
    """The base of every error that ireefleet raises on purpose."""

    kind = "unavailable"
    """Its name in the HTTP API."""


class RequestError(FleetError):
    """The request is wrong, and nothing was submitted or changed."""

    kind = "request"


class NotFoundError(RequestError):
    """The job, result or artifact that was asked for does not exist."""

    kind = "not_found"


class UnauthorizedError(RequestError):
    """The token is missing or wrong."""

    kind = "unauthorized"


class ForbiddenError(RequestError):
    """The token's role, or its owner, may not do that."""

    kind = "forbidden"


class TooLargeError(RequestError):
    kind = "too_large"


class MissingFilesError(RequestError):
    """A job names artifacts that the store does not have."""

    kind = "missing_files"


class ConflictError(RequestError):
    """The idempotency key was used before, for another job."""

    kind = "conflict"


class UnavailableError(FleetError):
    """The store, the scheduler or the server cannot be used right now."""


class SchedulerError(UnavailableError):
    """Our own scheduler cannot stay up, which waiting will not mend."""


class WaitTimeoutError(FleetError, TimeoutError):
    """The job had not finished in time. It goes on."""


class JobFailedError(FleetError):
    """A job has a result that was not expected, or has not finished. `report` has them all."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class VerificationError(JobFailedError, AssertionError):
    """`Fleet.verify` has found a wrong answer, a failure, or nothing to compare with."""


class SpecError(RequestError):
    """A job spec is wrong at one place."""

    kind = "spec"

    def __init__(self, problem: str, place: Place = (), origin: str = "") -> None:
        super().__init__(problem, place, origin)
        self.problem = problem
        self.place = place
        self.origin = origin

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.place)
        return ": ".join(part for part in (self.origin, path.lstrip("."), self.problem) if part)


_SENT: list[type[FleetError]] = [UnavailableError, RequestError, *RequestError.__subclasses__()]
ERRORS_BY_KIND = {each.kind: each for each in _SENT}


@contextmanager
def at(*place: str | int) -> Iterator[None]:
    """Attribute a problem raised in the block to a place in the spec. Blocks nest."""
    try:
        yield
    except SpecError as error:
        raise SpecError(error.problem, (*place, *error.place), error.origin) from None
    except ValueError as error:
        raise SpecError(str(error), place) from None


@contextmanager
def forgiving(is_forgiven: bool) -> Iterator[list[str]]:
    """Collect a `SpecError` of the block in a list if it is forgiven, and else raise it."""
    problems: list[str] = []
    try:
        yield problems
    except SpecError as error:
        if not is_forgiven:
            raise
        problems.append(str(error))


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a mistyped word, or else lists them."""
    known = list(choices)
    by_folded = {choice.lower(): choice for choice in known}
    if close := get_close_matches(word.lower(), by_folded, n=1):
        return f"Did you mean '{by_folded[close[0]]}'?"
    if not known:
        return "There is nothing to choose from."
    return f"Choose from: {', '.join(known[:24])}{', …' if len(known) > 24 else ''}."
