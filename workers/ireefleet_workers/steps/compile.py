"""Call the compiler: for a module, for its input phase alone, or for a crash's reproducer."""

import errno
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ireefleet_jobs.flags import type_conversions
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.tasks import (
    Answer,
    Compiled,
    CompileRequest,
    CompilerRequest,
    Lowered,
    LowerRequest,
    ReproduceRequest,
)
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.diagnostics import (
    compiler_cause,
    compiler_problem,
    crash_frames,
    runtime_problem,
)
from ireefleet_workers.modules import code_in_module, functions_in
from ireefleet_workers.software import installed_toolchain
from ireefleet_workers.steps.attempt import Attempt

_OUTPUT = "module.vmfb"
_REPRODUCER = "reproducer.mlir"
_THREADS_PAY_FROM = 64 << 10
"""Bytes of source. Below that, the compiler's threads cost more than they save."""
_NOT_THE_PROGRAMS_FAULT = re.compile(r"No space left|Cannot allocate|Too many open|unavailable")


def compile_module(request: CompileRequest, attempt: Attempt) -> Compiled:
    folder = attempt.lay_out(request.files, "compile")
    phases = ["--dump-compilation-phases-to=phases"] * request.keep_phases
    arguments = _arguments(request, folder, "-o", _OUTPUT, *phases)
    attempt.command = shlex.join(["iree-compile", *arguments])  # It gives the same bytes.
    if request.lowered:
        arguments[:1] = [str(attempt.blobs.path(request.lowered)), "--compile-from=input"]
    try:
        _run_compiler(arguments, attempt, folder, _OUTPUT)
        compiled = describe_module(folder / _OUTPUT, attempt, request.functions, request.flags)
    except TaskFailedError as error:
        compiled = Compiled(failure=error.failure)
    # Whatever else the compiler wrote was asked for, by `keep_ir` or by a flag.
    return compiled.replace(files=attempt.keep_all(folder, ".", but={*request.files, _OUTPUT}))


def lower_source(request: LowerRequest, attempt: Attempt) -> Lowered:
    folder, output = attempt.lay_out(request.files, "compile"), "lowered.ireefleet.mlirbc"
    phase = ("--compile-to=input", "--emit-mlir-bytecode", "-o", output)
    _run_compiler(_arguments(request, folder, *phase), attempt, folder, output)
    return Lowered(digest=attempt.keep(folder / output))


def reproduce_crash(request: ReproduceRequest, attempt: Attempt) -> Answer:
    """In a call of its own, since asking for a reproducer can itself change how a crash goes."""
    folder = attempt.lay_out(request.files, "compile")
    path = attempt.scratch / _REPRODUCER
    asking = ("-o", _OUTPUT, f"--mlir-pass-pipeline-crash-reproducer=../{_REPRODUCER}")
    try:
        _run_compiler(_arguments(request, folder, *asking), attempt, folder, _OUTPUT)
    except TaskFailedError as error:
        if error.failure.from_outside:
            raise
    with suppress(FileNotFoundError):
        if path.stat().st_size:
            return Answer(files={f"crash/{_REPRODUCER}": attempt.keep(path)})
    return Answer()


def _arguments(request: CompilerRequest, folder: Path, *more: str) -> list[str]:
    is_small = (folder / request.source).stat().st_size < _THREADS_PAY_FROM
    return [
        request.source_argument,
        *request.flags,
        *more,
        *["--mlir-disable-threading"] * is_small,
    ]


def _run_compiler(arguments: Sequence[str], attempt: Attempt, folder: Path, made: str) -> None:
    command = [str(installed_toolchain().compiler), *arguments]
    try:
        status, output = attempt.run_tool("The compiler", command, folder)
    except TaskFailedError as error:
        if error.failure.outcome is not Outcome.CRASH or error.failure.from_outside:
            raise
        frames, death = crash_frames(attempt.log), error.failure.message.removesuffix(".")
        message = (
            f"{death}{f' in {frames[0]}' if frames else ''}. That is a bug in IREE: report it."
        )
        crash = Failure(outcome=Outcome.CRASH, message=message, cause=" ← ".join(frames))
        raise TaskFailedError(crash) from None
    if status and os.strerror(errno.ENOSPC) in output and shutil.disk_usage(folder).free < 1 << 30:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if status or not (folder / made).is_file():
        problem = compiler_problem(output) or f"The compiler exited with {status} and no module."
        if re.search(r"""['"`]mhlo[.'"`]""", problem):
            problem += "\nIREE no longer reads MHLO. Import the model again, which gives StableHLO."
        if re.search(r"dense_resource<.*xf64>}> : \(\) -> tensor<\S*f32>", output):
            problem += "\nIREE cannot demote this model's f64 weights. Export it with f32."
        diagnostic = Failure(
            outcome=Outcome.ERROR,
            message=problem,
            cause=compiler_cause(output),
            repeatable=not _NOT_THE_PROGRAMS_FAULT.search(output),
        )
        raise TaskFailedError(diagnostic)


def describe_module(
    path: Path, attempt: Attempt, declared: Sequence[Function] = (), flags: Sequence[str] = ()
) -> Compiled:
    """Keep a module, with what it says of itself."""
    # Through a file, because a large module's listing would not survive the log's limit.
    listing = attempt.scratch / "module.listing"
    command = [str(installed_toolchain().module_dumper), f"./{path.name}"]
    status, output = attempt.run_tool("The module reader", command, path.parent, stdout=listing)
    if status:
        raise failed(
            Outcome.ERROR,
            f"{path.name} is not a whole module for IREE {installed_toolchain().version} "
            f"({runtime_problem(output)}). Compile it again with that release.",
        )
    dump, conversions = listing.read_text(errors="replace"), type_conversions(flags)
    # Only the torch ABI gives each function an asynchronous twin.
    convert = Function.converted_inside if "$async(" in dump else Function.converted
    functions = functions_in(dump, [convert(function, conversions) for function in declared])
    code, defects = code_in_module(path), tuple(f.defect for f in functions if f.defect)
    return Compiled(digest=attempt.keep(path), functions=functions, code=code, warnings=defects)
