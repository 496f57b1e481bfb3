"""The time of each dispatch, and a device's profile, from IREE's own `iree-benchmark-module`."""

import uuid

from ireefleet_jobs.job import Files
from ireefleet_jobs.spec import Benchmark
from ireefleet_jobs.stock import StockCall, module_flags, parameter_files
from ireefleet_jobs.tasks import Entry
from ireefleet_jobs.tensors.types import raw_bytes
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.diagnostics import runtime_problem
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.running import device_uri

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
    entry: Entry, settings: Benchmark, threads: int | None, attempt: Attempt
) -> tuple[Files, list[str]]:
    """The files that were asked for, of the case's first call, and why any is missing."""
    wanted = [
        name
        for name, asked in zip(_FLAGS, (settings.dispatches, settings.profile), strict=True)
        if asked
    ]
    if not wanted:
        return {}, []
    execution, files, problems = entry.execution, {}, []
    (folder := attempt.scratch / uuid.uuid4().hex).mkdir(parents=True)
    for name, digest in ({"module.vmfb": execution.module} | parameter_files(execution)).items():
        (folder / name).symlink_to(attempt.blobs.path(digest))
    call = StockCall(attempt.blobs.open, execution.calls[0], execution.built[0])
    command = [
        str(attempt.provide(entry.toolchain).tool("iree-benchmark-module")),
        *module_flags(execution, device_uri(execution, attempt)),
        *call.input_flags(),
        *([f"--task_topology_max_group_count={threads}"] if threads else []),
    ]
    for name, load in call.files.items():
        (folder / name).write_bytes(raw_bytes(load()))
    for name in wanted:
        path, seconds = folder / name, 30 + 12 * attempt.order.limits.run_timeout
        try:
            printed = None if name == _PROFILE else path
            ended = attempt.run_tool(
                "The profiler", [*command, *_FLAGS[name]], folder, stdout=printed, seconds=seconds
            )
            problem = runtime_problem(ended.output) if ended.status or not path.exists() else None
        except TaskFailedError as error:
            if error.failure.ends_the_attempt:
                raise
            problem = str(error)
        if problem is None:
            files[f"timing/{name}"] = attempt.keep(path)
        else:
            problems.append(f"This toolchain and device gave no {name}: {problem}")
    return files, problems
