"""The step `benchmark`: time cases that have verified."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.calls import Execution
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.results.report import Timing
from ireefleet_jobs.spec.job_spec import Benchmark


class Timed(Answer):
    """Of one entry."""

    timing: Timing | None = None


class Benchmarked(Answer):
    entries: tuple[Timed, ...] = ()


class BenchmarkCandidate(Value):
    """One of the modules that a benchmark times."""

    execution: Execution
    toolchain: Toolchain | None
    threads: int | None
    mode: str


class BenchmarkRequest(Request):
    """Time the entries in turns, on one device."""

    step = Step.BENCHMARK
    answer_type = Benchmarked
    rank = 5  # Last, since each one empties a device.
    runs_a_module = True
    cacheable = False

    position: str
    entries: tuple[BenchmarkCandidate, ...]
    settings: Benchmark
    reference: Model | None
    """To be timed on the first entry's calls."""

    def own_inputs(self) -> set[Digest]:
        tools = (digest for e in self.entries if e.toolchain for digest in e.toolchain.digests)
        runs = (digest for entry in self.entries for digest in entry.execution.inputs())
        return {*runs, *tools, *(self.reference.files.values() if self.reference else ())}
