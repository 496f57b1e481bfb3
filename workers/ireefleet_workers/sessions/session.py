"""What a step may do on a device, and what to say when the runtime refuses or dies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.resolve.job import Parameters
from ireefleet_jobs.results.causes import cause_of
from ireefleet_jobs.results.report import RunCost
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import lacking_module, runtime_problem
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, failed
from ireefleet_workers.runner.wire import Header, Payload

_ADVICE = {
    "parameter": (
        "Its weights must come in a whole archive, under the scope, the names and the sizes that "
        'it declares. A job file gives them with `parameters = { SCOPE = "FILE" }`.'
    ),
    "version mismatch": "Compile it again with this release of IREE.",
}
_NO_ROOM = re.compile(
    r"RESOURCE_EXHAUSTED|CUDA_ERROR_DEVICE_UNAVAILABLE"
    r"|\[vkCreateDevice\] VK_ERROR_INITIALIZATION_FAILED"
)
"""The code of IREE's status, CUDA's for a GPU in exclusive mode that another process has, and what
NVIDIA's Vulkan driver says if a GPU's memory is too full to open it."""
_TOO_LARGE_A_KERNEL = re.compile(
    r"LAUNCH_OUT_OF_RESOURCES|LaunchOutOfResources|available per-worker"
)
"""These have that status too, though no amount of free memory would help."""
_REFUSED = "The runtime refused it"
"""Every stored cause of a refusal starts so."""
_CRASH_ADVICE = "Check the inputs for indices out of range and for dynamic sizes that disagree."


@dataclass(frozen=True)
class ModuleCalls:
    """A module, and the calls to make on it in order."""

    module: Digest
    parameters: Sequence[Parameters]
    calls: list[Header]
    """As `ModuleCall.encoded` gives them."""
    tensors: Sequence[Payload]
    """The bytes of all the inputs that are no numbers. A named buffer has them once."""
    prompt: tuple[Header, Payload] | None = None
    """If the calls are the steps of a generation: its prompt for a runner, and its bytes."""
    modules: Sequence[Digest] = ()
    """Further ones, which are loaded first."""


class CallOutputs(NamedTuple):
    described: list[list[Header]]
    """For each call, its outputs in the form of inputs."""
    assertions: list[list[Header]]
    """For each call, those that the module evaluated: each has a `kind`, and `operands`."""
    tensors: list[Payload]
    """The bytes of all outputs, and then of all operands."""


class TimingSetup(NamedTuple):
    estimate: float
    """Seconds for one pass over the calls."""
    overhead: float | None
    """Seconds for as many calls that do nothing."""
    threads: int
    least_per_sample: float = 0
    """Seconds, where each sample takes a process of its own."""
    tool: str = ""


class DeviceSession(ABC):
    """An open device, on which modules are loaded, called and timed.

    Its methods raise `TaskFailedError` if the module fails.
    """

    def __init__(
        self, attempt: Attempt, uri: str, toolchain: Toolchain | None, *, for_timing: bool
    ) -> None:
        """A session for timing shares no process with other work, before or after."""
        self.attempt, self.uri, self.toolchain = attempt, uri, toolchain
        self.for_timing = for_timing
        self.warnings: tuple[str, ...] = ()
        self.cost: RunCost | None = None
        """Of its latest `call`, where that can be told apart from the runtime's own."""
        self.first_token: float | None = None
        """Of its latest `sample` of a generation: the seconds to the first token."""
        self.cpu_seconds = 0.0
        """What it has used of this machine while timing, which is thus no other program's noise."""

    @abstractmethod
    def load(self, program: ModuleCalls) -> None:
        """Whether the device takes the module may show only at the next request."""

    @abstractmethod
    def call(self, limits: ChildLimits) -> CallOutputs:
        """Make each call once, on a fresh instance of the module."""

    def generate(self, limits: ChildLimits) -> tuple[list[int], list[int]]:
        """Give the tokens of a free run, and those that it chooses when fed the reference's."""
        raise failed(Fault.UNSUPPORTED, "Only a device of a node itself can generate text.")

    @abstractmethod
    def prepare_timing(
        self,
        limits: ChildLimits,
        *,
        threads: int,
        is_streamed: bool,
        warm_up: float,
        flags: Sequence[str] = (),
    ) -> TimingSetup: ...

    @abstractmethod
    def sample(self, limits: ChildLimits, seconds: float) -> float:
        """Repeat the calls for about that long. Gives the seconds of one pass, or of one token."""

    @abstractmethod
    def close(self) -> None: ...


def refusal(status: str, *, is_in_our_words: bool = False) -> TaskFailedError:
    advice = next((text for sign, text in _ADVICE.items() if sign in status), "")
    lacks_memory = _NO_ROOM.search(status) and not _TOO_LARGE_A_KERNEL.search(status)
    code = Fault.MEMORY_REFUSED if lacks_memory else Fault.REFUSED
    problem = runtime_problem(status)
    cause = _REFUSED if is_in_our_words else cause_of(f"{_REFUSED}: {problem}")
    lacking = lacking_module(status)
    error = failed(code, f"The runtime refused it: {problem}.", cause, lacking or advice)
    return TaskFailedError(error.failure.replace(precedes_calls=bool(lacking or advice)))


@contextmanager
def advising_on_a_crash(limits: ChildLimits) -> Iterator[None]:
    try:
        yield
    except TaskFailedError as error:
        if error.failure.code is Fault.CRASH and limits.timeout_key and not error.failure.advice:
            raise TaskFailedError(error.failure.replace(advice=_CRASH_ADVICE)) from None
        raise
