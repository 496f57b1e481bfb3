"""What a task asks of a node, and the key that makes equal work one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from pydantic import Field

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value, digest_of
from ireefleet_jobs.devices.inventory import Needs, Pairs
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.protocol.answers import (
    Answer,
    Benchmarked,
    Checked,
    Compared,
    Compiled,
    Imported,
    Lowered,
    Probed,
    Referenced,
    Verified,
)
from ireefleet_jobs.resolve.job import Files, Job, JobLimits, Model, Parameters
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.spec.job_spec import Benchmark
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import Expected, StoredTensor, Tensor
from ireefleet_jobs.tensors.types import TensorType


class BoundCall(Value):
    """A call whose tensors are in the function's order and have been checked against it."""

    function: Function
    inputs: tuple[Tensor, ...]
    expect: tuple[Expected, ...] | None = None


class PinnedFunction(Value):
    """A function fixed to the input types of a call, and its name in the module."""

    name: str
    function: str
    inputs: tuple[TensorType, ...]


class Execution(Value):
    """Calls to make on one fresh instance of a compiled module."""

    module: Digest
    parameters: tuple[Parameters, ...]
    driver: str | None
    calls: tuple[BoundCall, ...]
    built: tuple[Function, ...]
    """For each call, its function as compiled: a demotion may have changed the types."""

    def inputs(self) -> set[Digest]:
        return {self.module, *(p.digest for p in self.parameters), *_stored_in(self.calls)}


class BenchmarkCandidate(Value):
    """One contender in a benchmark."""

    execution: Execution
    toolchain: Toolchain | None
    threads: int | None
    mode: str


class Request(Value):
    """All that can change a task's answer, and nothing else: the key is its digest."""

    step: ClassVar[Step]
    answer_type: ClassVar[type[Answer]]
    cacheable: ClassVar[bool] = True

    software: dict[str, str]
    """Fingerprints of the toolchain and the frontend that do the work."""
    toolchain: Toolchain | None = None
    """To be installed and used in place of the node's own."""

    def inputs(self) -> set[Digest]:
        """The artifacts that the node needs."""
        return self.own_inputs() | set(self.toolchain.wheels.values() if self.toolchain else ())

    def own_inputs(self) -> set[Digest]:
        return set()


class InstallRequest(Request):
    """Find out, once for a job, whether its toolchain can be had. Other nodes follow by need."""

    step = Step.INSTALL
    answer_type = Answer
    cacheable = False


class ImportRequest(Request):
    step = Step.IMPORT
    answer_type = Imported

    model: Model
    route: Route
    pins: tuple[PinnedFunction, ...]
    as_text: bool
    keep_dialect: bool

    def own_inputs(self) -> set[Digest]:
        return set(self.model.files.values())


class ReferenceRequest(Request):
    step = Step.REFERENCE
    answer_type = Referenced

    model: Model
    calls: tuple[BoundCall, ...]

    def own_inputs(self) -> set[Digest]:
        return {*self.model.files.values(), *_stored_in(self.calls)}


class ProbeRequest(Request):
    """Find the first of these architectures that the compiler knows."""

    step = Step.PROBE
    answer_type = Probed

    kind: str
    candidates: tuple[str, ...]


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


class LowerRequest(CompilerRequest):
    step = Step.LOWER
    answer_type = Lowered


class ReproduceRequest(CompilerRequest):
    step = Step.REPRODUCE
    answer_type = Answer


class CompileRequest(CompilerRequest):
    step = Step.COMPILE
    answer_type = Compiled

    functions: tuple[Function, ...]
    """As the source declares them, for the modules that do not record their own signatures."""
    route: str
    keep_phases: bool
    lowered: Lowered | None = Field(None, exclude=True)
    """The source after the input phase. It saves time and changes nothing, so no key has it."""

    def own_inputs(self) -> set[Digest]:
        return super().own_inputs() | ({self.lowered.digest} if self.lowered else set())


class VerifyRequest(Request):
    """A test of hardware, which is never cached or shared."""

    step = Step.VERIFY
    answer_type = Verified
    cacheable = False

    position: str
    """Of its result, so that two equal cases both run."""
    execution: Execution
    tolerance: Tolerance
    conversions: dict[str, str]
    """The element types that the compiler replaced, which set the default tolerances."""
    keep_outputs: bool
    random_reference: bool
    """The expected outputs are a framework's answer to random inputs."""

    def own_inputs(self) -> set[Digest]:
        return self.execution.inputs()


class BenchmarkRequest(Request):
    """Time the entries in turns, on one device."""

    step = Step.BENCHMARK
    answer_type = Benchmarked
    cacheable = False

    position: str
    entries: tuple[BenchmarkCandidate, ...]
    settings: Benchmark
    reference: Model | None
    """To be timed on the first entry's calls."""

    def own_inputs(self) -> set[Digest]:
        files = [e.toolchain.wheels for e in self.entries if e.toolchain]
        files += [self.reference.files] if self.reference else []
        runs = (digest for entry in self.entries for digest in entry.execution.inputs())
        return {*runs, *(digest for each in files for digest in each.values())}


class CompareRequest(Request):
    step = Step.COMPARE
    answer_type = Compared

    runs: tuple[tuple[Output, ...], ...]
    tolerance: Tolerance
    conversions: dict[str, str]

    def own_inputs(self) -> set[Digest]:
        return {output.artifact for outputs in self.runs for output in outputs}


class CheckRequest(Request):
    """Run the known-good suite. It is the fleet's own work, and belongs to no job."""

    step = Step.VERIFY
    answer_type = Checked
    cacheable = False

    of_the_node: bool = False
    """Also prove that the node's disks and its compiler work."""


REQUEST_TYPES: dict[Step, type[Request]] = {
    kind.step: kind
    for kind in (
        InstallRequest,
        ImportRequest,
        ReferenceRequest,
        ProbeRequest,
        LowerRequest,
        CompileRequest,
        ReproduceRequest,
        VerifyRequest,
        CompareRequest,
        BenchmarkRequest,
    )
}


def key_of(request: Request, scope: str = "") -> str:
    """The task's key. Tasks are equal only within a scope: one job, or one build of ireefleet."""
    text = f"{scope}\n{request.step}\n{request.model_dump_json()}"
    return digest_of(text.encode()).removeprefix("sha256:")


@dataclass(frozen=True)
class TaskSpec:
    """A task as a job asks for it."""

    request: Request
    needs: Needs
    limits: JobLimits
    label: str
    memory: int = 256 << 20
    """A guess at what it will use, to keep a node from starting more than it can hold."""
    device_memory: int = 0
    """The least that it will use on a GPU."""
    instead: Needs | None = None
    """Give up at once when nothing meets `needs` but something meets these."""
    priority: int = 0
    ignores_cache: bool = False
    """It runs although an answer may be cached, and its own answer replaces that one."""


A = TypeVar("A", bound=Answer, covariant=True)


@dataclass(frozen=True)
class FinishedTask(Generic[A]):
    """A finished task, as a job hears of it."""

    task_id: int
    answer: A
    node: str | None = None
    device_id: str | None = None


@dataclass(frozen=True)
class TaskRecord:
    """A finished task, as the store has it."""

    request: Request
    answer: Answer


class StoredTaskRecord(Value):
    """A `TaskRecord` as JSON text, in the build's own form."""

    step: Step
    request: str
    answer: str

    def parsed(self) -> TaskRecord:
        kind = REQUEST_TYPES[self.step]
        return TaskRecord(
            kind.model_validate_json(self.request),
            kind.answer_type.model_validate_json(self.answer),
        )


class JobRecord(Value):
    """A job with its finished tasks. Only the same build of ireefleet can read the texts."""

    build: str
    job: str
    tasks: list[StoredTaskRecord]

    @property
    def definition(self) -> Job:
        return Job.model_validate_json(self.job)

    @property
    def works(self) -> list[TaskRecord]:
        return [each.parsed() for each in self.tasks]


def _stored_in(calls: tuple[BoundCall, ...]) -> Iterator[Digest]:
    for call in calls:
        yield from (
            t.digest for t in (*call.inputs, *(call.expect or ())) if isinstance(t, StoredTensor)
        )
