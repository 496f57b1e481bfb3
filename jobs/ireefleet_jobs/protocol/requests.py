"""What every request has, whatever its step."""

from typing import ClassVar

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.devices.inventory import Pairs
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.resolve.job import Files


class Request(Value):
    """All that can change a task's answer, and nothing else: the key is its digest."""

    step: ClassVar[Step]
    answer_type: ClassVar[type[Answer]]
    rank: ClassVar[int]
    """Among one job's tasks the lowest goes first: the later steps, so that results come early."""
    cacheable: ClassVar[bool] = True
    uses_toolchain: ClassVar[bool] = True
    uses_bindings: ClassVar[bool] = False
    """Of IREE's compiler. A build folder has none, so the node's own then do the work."""
    runs_a_module: ClassVar[bool] = False
    """Then `run_timeout` limits it, and not `compile_timeout`."""

    software: dict[str, str]
    """Fingerprints of the toolchain and the frontend that do the work."""
    toolchain: Toolchain | None = None
    """To be installed and used in place of the node's own."""

    def inputs(self) -> set[Digest]:
        """The artifacts that the node needs."""
        return self.own_inputs() | (self.toolchain.digests if self.toolchain else set())

    def uses(self, toolchain: Toolchain) -> bool:
        return self.uses_toolchain and not (toolchain.build and self.uses_bindings)

    def own_inputs(self) -> set[Digest]:
        return set()


class CompilerRequest(Request):
    source: str
    files: Files
    flags: tuple[str, ...]
    on: Pairs = ()
    """A job that says where to compile must not share a task with one that says otherwise."""

    @property
    def source_argument(self) -> str:
        """The source's path ends up in the module, so the compiler sees a stable, relative one."""
        return f"./{self.source}" if self.source.startswith(("-", "@")) else self.source

    def own_inputs(self) -> set[Digest]:
        return set(self.files.values())
