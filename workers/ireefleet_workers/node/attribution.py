"""Before a failure stands as the program's, rule out that it was the node's."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.tasks import CompilerRequest, key_of
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.blobs import lack_of_room
from ireefleet_workers.base.diagnostics import mentions_system_trouble
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.steps.device_check import require_sound_compiler

_ROOMY = 1 << 30


def disk_trouble(folder: Path) -> Failure | None:
    """Look for a broken disk, on which tools fail in many ways that are no program's fault."""
    for each in (folder / "blobs", folder / "scratch", Path(tempfile.gettempdir())):
        try:
            if each.parent == folder:
                each.mkdir(parents=True, exist_ok=True)
            if lack := lack_of_room(each):
                return Failure.of(Fault.NODE_UNSOUND, lack)
            with tempfile.TemporaryFile(dir=each, buffering=0) as file:
                file.write(b"sound")
        except OSError as error:
            evidence = f"It cannot write in {each}: {error.strerror}."
            return Failure.of(Fault.NODE_UNSOUND, f"{evidence} Mend that; work goes on by itself.")
    return None


def failure_of_system_error(error: OSError | MemoryError) -> Failure:
    """Describe an error that the system gave to the node's own process."""
    if isinstance(error, OSError) and error.errno == errno.E2BIG:
        return Failure.of(Fault.REFUSED, "Its flags are too long for a command. Shorten them.")
    message = f"The node could not do its part: {error}. Check its disk and memory."
    return Failure.of(Fault.NODE_ERROR, message)


def is_doubtful(failure: Failure, attempt: Attempt) -> bool:
    """Whether trouble that has passed since may have caused it, which a second run would show."""
    if not failure.blames_program:
        return False
    is_unexplained = failure.code is Fault.REFUSED and _compiles(attempt)
    return is_unexplained or mentions_system_trouble(f"{failure.message}\n{attempt.log}")


def as_seen_here(failure: Failure, attempt: Attempt) -> Failure:
    """The failure with the right owner. Call it while the attempt's files still take their room."""
    if not failure.blames_program:
        return failure
    said = f"{failure.message}\n{attempt.log}"
    if os.strerror(errno.ENOSPC) in said and _free(attempt.scratch.parent) < _ROOMY:
        message = f"The disk of {attempt.scratch.parent} is too full for it. Free some space."
        return Failure.of(Fault.NODE_ERROR, message)
    if attempt.has_lost_a_file():
        message = f"Its files vanished from {attempt.scratch.parent} while it ran."
        return Failure.of(Fault.NODE_ERROR, message)
    if failure.code in (Fault.REFUSED, Fault.CRASH) and _compiles(attempt):
        try:
            _rule_out_the_compiler(failure, attempt)
        except TaskFailedError as error:
            return error.failure
        except OSError as error:
            return failure_of_system_error(error)
    if failure.policy.is_cached and mentions_system_trouble(said):
        return failure.replace(code=Fault.REFUSED)
    return failure.replace(in_used_child=attempt.may_blame_a_used_child())


def _rule_out_the_compiler(failure: Failure, attempt: Attempt) -> None:
    """A crash that a sound compiler has had here, on this input and at this place, stands."""
    key = key_of(attempt.order.request, failure.cause)
    seen_before = attempt.scratch.parent.with_name("known-good") / f"crash-{key}"
    is_placed = failure.code is Fault.CRASH and bool(failure.cause)
    if is_placed and seen_before.exists():
        return
    require_sound_compiler(attempt)
    if is_placed:
        seen_before.parent.mkdir(exist_ok=True)
        seen_before.touch()


def _compiles(attempt: Attempt) -> bool:
    return isinstance(attempt.order.request, CompilerRequest)


def _free(folder: Path) -> int:
    return shutil.disk_usage(folder).free if folder.is_dir() else 0
