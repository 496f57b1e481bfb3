"""What a step may do on a device: open it, load a module, call it, time it, and close it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.resolve.job import Parameters
from ireefleet_jobs.results.report import RunCost
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.watchdog import ChildLimits
from ireefleet_workers.runner.wire import Header, Payload


@dataclass(frozen=True)
class ModuleCalls:
    """A module, and the calls to make on it in order."""

    module: Digest
    parameters: Sequence[Parameters]
    calls: list[Header]
    """Each has a `function` and `inputs`, which are a `number`, or a `shape` and an `element`.
    Its `outputs` are each a `number`, or an `element` if the module declares one."""
    tensors: Sequence[Payload]
    """The bytes of all the inputs that are no numbers."""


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
    """Making one opens it. Its methods raise `TaskFailedError` if the module fails."""

    def __init__(
        self, attempt: Attempt, uri: str, toolchain: Toolchain | None, *, for_timing: bool
    ) -> None:
        """One for timing shares no process with other work, before or after."""
        self.attempt, self.uri, self.toolchain = attempt, uri, toolchain
        self.for_timing = for_timing
        self.warnings: tuple[str, ...] = ()
        self.cost: RunCost | None = None
        """Of its latest `call`, where that can be told apart from the runtime's own."""
        self.cpu_seconds = 0.0
        """What it has used of this machine while timing, which is thus no other program's noise."""

    @abstractmethod
    def load(self, program: ModuleCalls) -> None:
        """Whether the device takes the module may show only at the next request."""

    @abstractmethod
    def call(self, limits: ChildLimits) -> CallOutputs:
        """Make each call once, on a fresh instance of the module."""

    @abstractmethod
    def prepare_timing(
        self, limits: ChildLimits, *, threads: int, is_streamed: bool, warm_up: float
    ) -> TimingSetup: ...

    @abstractmethod
    def sample(self, limits: ChildLimits, seconds: float) -> float:
        """Repeat the calls for about that long. Gives the seconds of one pass over them."""

    @abstractmethod
    def close(self) -> None: ...
