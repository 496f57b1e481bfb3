"""Compile a source to a module."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.protocol.steps.compile import Compiled, CompileRequest
from ireefleet_jobs.protocol.steps.lower import Lowered
from ireefleet_jobs.results.report import CompileCost
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import (
    LONGEST_LISTING,
    MODULE_FILE,
    compiler_arguments,
    describe_module,
    require_success,
    run_compiler,
)
from ireefleet_workers.children.process import ToolExit
from ireefleet_workers.children.watchdog import TaskFailedError

_COUNTING, _COUNTS = "--iree-scheduling-dump-statistics", "statistics.json"


def run(request: CompileRequest, attempt: Attempt) -> Compiled:
    folder = attempt.lay_out(request.files, "compile")
    phases = ["--dump-compilation-phases-to=phases"] * request.keep_phases
    arguments = compiler_arguments(request, attempt, folder, "-o", MODULE_FILE, *phases)
    attempt.command = shlex.join(["iree-compile", *arguments])  # What follows changes no byte.
    if not any(flag.startswith(_COUNTING) for flag in request.flags):
        arguments += [f"{_COUNTING}-format=json", f"{_COUNTING}-file=../{_COUNTS}"]
    ended = resumed = request.lowered and _resume(request.lowered, arguments, attempt, folder)
    try:
        require_success(
            ended := ended or run_compiler(arguments, attempt, folder), folder / MODULE_FILE
        )
        compiled = describe_module(folder / MODULE_FILE, attempt, request.functions, request.flags)
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
        compiled = Compiled(failure=error.failure)
    earlier = (request.lowered.cost if request.lowered and resumed else None) or CompileCost(
        seconds=0, peak_memory=0
    )
    cost = ended and CompileCost(
        seconds=round(earlier.seconds + ended.seconds, 3),
        peak_memory=max(earlier.peak_memory, ended.peak_memory),
        size=attempt.made.get(compiled.digest),
        dispatches=_dispatches(attempt),
    )
    # Whatever else the compiler wrote was asked for, by `keep_ir` or by a flag.
    files = attempt.keep_all(folder, ".", but={*request.files, MODULE_FILE})
    return compiled.replace(files=files, cost=cost)


def _resume(
    lowered: Lowered, arguments: Sequence[str], attempt: Attempt, folder: Path
) -> ToolExit | None:
    """None if that fails: a failure must be the one that the recorded command gives."""
    source = str(attempt.lay_out({"input.mlirbc": lowered.digest}, "lowered") / "input.mlirbc")
    try:
        ended = run_compiler([source, "--compile-from=input", *arguments[1:]], attempt, folder)
        if not ended.status:
            return ended
    except TaskFailedError as error:
        if error.failure.code is not Fault.CRASH:
            raise
    attempt.log = ""
    return None


def _dispatches(attempt: Attempt) -> int | None:
    with suppress(FileNotFoundError), attempt.open_made(attempt.scratch / _COUNTS) as file:
        if counted := re.search(rb'"dispatch-count": (\d{1,9})', file.read(LONGEST_LISTING)):
            return int(counted[1])
    return None
