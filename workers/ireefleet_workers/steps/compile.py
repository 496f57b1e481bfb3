"""Compile a source to a module."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.protocol.steps.compile import Compiled, CompileRequest
from ireefleet_jobs.results.report import CompileCost
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import (
    LONGEST_LISTING,
    MODULE_FILE,
    compiler_arguments,
    describe_module,
    require_success,
    run_compiler_quickly,
)
from ireefleet_workers.base.resources import cpu_name
from ireefleet_workers.children.process import ToolExit
from ireefleet_workers.children.watchdog import TaskFailedError

_COUNTING, _COUNTS = "--iree-scheduling-dump-statistics", "statistics.json"
_NO_COST = CompileCost(seconds=0, peak_memory=0)


def run(request: CompileRequest, attempt: Attempt) -> Compiled:
    folder = attempt.lay_out(request.files, "compile")
    phases = ["--dump-compilation-phases-to=phases"] if request.keep_phases else []
    arguments = compiler_arguments(request, attempt, folder, "-o", MODULE_FILE, *phases)
    attempt.command = shlex.join(["iree-compile", *arguments])  # What follows changes no byte.
    if not any(flag.startswith(_COUNTING) for flag in request.flags):
        arguments += [f"{_COUNTING}-format=json", f"{_COUNTING}-file=../{_COUNTS}"]
    ended, earlier = _resume(request, arguments, attempt, folder), _NO_COST
    if ended and request.lowered:
        earlier = request.lowered.cost or _NO_COST
    try:
        ended = ended or run_compiler_quickly(request, arguments, attempt, folder)
        require_success(ended, folder / MODULE_FILE)
        compiled = describe_module(folder / MODULE_FILE, attempt, request.functions, request.flags)
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
        compiled = Compiled(failure=error.failure)
    cost = ended and CompileCost(
        seconds=round(earlier.seconds + ended.seconds, 3),
        peak_memory=max(earlier.peak_memory, ended.peak_memory),
        size=attempt.made.get(compiled.digest),
        dispatches=_dispatches(attempt),
        hardware=cpu_name(),
    )
    # Whatever else the compiler wrote was asked for, by `keep_ir` or by a flag.
    files = attempt.keep_all(folder, ".", but={*request.files, MODULE_FILE})
    return compiled.replace(files=files, cost=cost)


def _resume(
    request: CompileRequest, arguments: Sequence[str], attempt: Attempt, folder: Path
) -> ToolExit | None:
    """From the shared input phase. None if that fails: a failure must be the recorded command's."""
    if not request.lowered:
        return None
    source = attempt.lay_out({"input.mlirbc": request.lowered.digest}, "lowered") / "input.mlirbc"
    resuming = [str(source), "--compile-from=input", *arguments[1:]]
    try:
        if not (ended := run_compiler_quickly(request, resuming, attempt, folder)).status:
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
