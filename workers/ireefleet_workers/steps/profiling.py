"""The time of each dispatch, and a device's profile, from IREE's own `iree-benchmark-module`."""

import uuid

from ireefleet_jobs.protocol.steps.benchmark import BenchmarkCandidate
from ireefleet_jobs.protocol.stock_calls import StockCall, module_flags, parameter_files
from ireefleet_jobs.resolve.job import Files
from ireefleet_jobs.spec.job_spec import Benchmark
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import runtime_problem
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.steps.inputs import bytes_of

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
    entry: BenchmarkCandidate, settings: Benchmark, threads: int | None, attempt: Attempt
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
    execution, files, problems = entry.execution, {}, []
    stored = {"module.vmfb": execution.module} | parameter_files(execution)
    folder = attempt.lay_out(stored, uuid.uuid4().hex)
    call = StockCall(execution.calls[0], execution.built[0])
    toolchain = attempt.provide(entry.toolchain)
    command = [
        str(toolchain.tool("iree-benchmark-module")),
        *module_flags(execution, attempt.device.uri_with(execution.driver)),
        *call.input_flags(attempt.blobs.open),
        *([f"--task_topology_max_group_count={threads}"] if threads else []),
    ]
    inputs = call.input_files()
    for name, payload in zip(inputs, bytes_of(list(inputs.values()), attempt), strict=True):
        attempt.as_file(payload).replace(folder / name)
    for name in wanted:
        path, seconds = folder / name, 30 + 12 * attempt.order.limits.run_timeout
        try:
            printed = None if name == _PROFILE else path
            ended = attempt.run_tool(
                "The profiler",
                [*command, *_FLAGS[name]],
                folder,
                stdout=printed,
                seconds=seconds,
                readable=[toolchain.root],
            )
            problem = runtime_problem(ended.output) if ended.status or not path.exists() else None
        except TaskFailedError as error:
            if not error.failure.is_programs:
                raise
            problem = str(error)
        if problem is None:
            files[f"timing/{name}"] = attempt.keep(path)
        else:
            problems.append(f"This toolchain and device gave no {name}: {problem}")
    return files, problems
