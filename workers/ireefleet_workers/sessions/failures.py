"""What to say when the runtime refuses a module or dies of it, however it was run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ireefleet_jobs.base.faults import Fault
from ireefleet_workers.base.diagnostics import runtime_problem
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, failed

_ADVICE = {
    "parameter": 'Give the weights with `parameters = { SCOPE = "FILE" }`.',
    "version mismatch": "Compile it again with this release of IREE.",
}
_NO_ROOM = re.compile(r"RESOURCE_EXHAUSTED|CUDA_ERROR_DEVICE_UNAVAILABLE")
"""The code of IREE's status, and CUDA's for a GPU in exclusive mode that another process has."""
_CRASH_ADVICE = "Check the inputs for indices out of range and for dynamic sizes that disagree."


def refusal(status: str) -> TaskFailedError:
    advice = next((text for sign, text in _ADVICE.items() if sign in status), "")
    message = f"The runtime refused it: {runtime_problem(status)}. {advice}".strip()
    return failed(Fault.MEMORY_REFUSED if _NO_ROOM.search(status) else Fault.REFUSED, message)


@contextmanager
def advising_on_a_crash(limits: ChildLimits) -> Iterator[None]:
    try:
        yield
    except TaskFailedError as error:
        if error.failure.code is Fault.CRASH and limits.timeout_key:
            raise failed(Fault.CRASH, f"{error.failure.message} {_CRASH_ADVICE}") from None
        raise
