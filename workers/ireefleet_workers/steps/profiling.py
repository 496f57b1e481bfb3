"""The time of each dispatch, and a device's profile, from IREE's own `iree-benchmark-module`."""

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.iree.toolchains import BENCHMARK_TOOL
from ireefleet_jobs.resolve.job import Files
from ireefleet_jobs.spec.job_spec import Benchmark
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.sessions.tools import ToolSession
from ireefleet_workers.steps.interleaving import CandidateSamples

_PROFILE = "profile.ireeprof"
_FLAGS = {
    "dispatches.txt": ["--dispatch_statistics=true"],
    _PROFILE: [
        "--device_profiling_mode=queue-events,host-execution",
        f"--device_profiling_output={_PROFILE}",
        "--benchmark_min_time=10x",
    ],
}


def profile(
    candidate: CandidateSamples, settings: Benchmark, threads: int | None, attempt: Attempt
) -> tuple[Files, list[str]]:
    """The files that were asked for, of the case's first call, and why any is missing."""
    wanted = [
        name
        for name, asked in zip(_FLAGS, (settings.dispatches, settings.profile), strict=True)
        if asked
    ]
    if not wanted:
        return {}, []
    assert attempt.device
    entry, files, problems = candidate.entry, {}, []
    uri = attempt.device.uri_with(entry.execution.driver)
    session = ToolSession(attempt, uri, entry.toolchain, for_timing=True)
    session.load(candidate.program)
    if threads:
        session.use_threads(threads)
    limits = attempt.child_limits("The profiler", 30 + 12 * attempt.order.limits.run_timeout)
    for name in wanted:
        try:
            printed = "" if name == _PROFILE else name
            session.run_tool(BENCHMARK_TOOL, _FLAGS[name], limits, [name], stdout=printed)
            files[f"timing/{name}"] = attempt.keep(session.folder / name)
        except FileNotFoundError:
            problems.append(f"This toolchain and device gave no {name}.")
        except TaskFailedError as error:
            if not error.failure.is_programs and error.failure.code is not Fault.UNSUPPORTED:
                raise
            problems.append(f"This toolchain and device gave no {name}: {error}")
    return files, problems
