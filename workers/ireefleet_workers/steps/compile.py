"""Call the compiler: for a module, for its input phase alone, or for a crash's reproducer."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.iree.flags import type_conversions
from ireefleet_jobs.iree.spellings import respelled
from ireefleet_jobs.protocol.answers import Answer, Compiled, Lowered
from ireefleet_jobs.protocol.tasks import (
    CompileRequest,
    CompilerRequest,
    LowerRequest,
    ReproduceRequest,
)
from ireefleet_jobs.results.report import CompileCost
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_workers.attempts.attempt import Attempt, ToolExit
from ireefleet_workers.base.diagnostics import (
    compiler_cause,
    compiler_problem,
    crash_frames,
    is_diagnostic,
    linker_signal,
    runtime_problem,
)
from ireefleet_workers.base.module_info import code_in_module, functions_in
from ireefleet_workers.base.software import known_flags
from ireefleet_workers.children.watchdog import TaskFailedError, death_of, failed

_OUTPUT = "module.vmfb"
_REPRODUCER = "reproducer.mlir"
_COUNTING, _COUNTS = "--iree-scheduling-dump-statistics", "statistics.json"
_THREADS_PAY_FROM = 64 << 10
"""Bytes of source. Below that, the compiler's threads cost more than they save."""
_LONGEST_LISTING = 64 << 20


def compile_module(request: CompileRequest, attempt: Attempt) -> Compiled:
    folder = attempt.lay_out(request.files, "compile")
    phases = ["--dump-compilation-phases-to=phases"] * request.keep_phases
    arguments = _arguments(request, attempt, folder, "-o", _OUTPUT, *phases)
    attempt.command = shlex.join(["iree-compile", *arguments])  # What follows changes no byte.
    if not any(flag.startswith(_COUNTING) for flag in request.flags):
        arguments += [f"{_COUNTING}-format=json", f"{_COUNTING}-file=../{_COUNTS}"]
    ended = resumed = request.lowered and _resume(request.lowered, arguments, attempt, folder)
    try:
        require_success(
            ended := ended or _run_compiler(arguments, attempt, folder), folder / _OUTPUT
        )
        compiled = describe_module(folder / _OUTPUT, attempt, request.functions, request.flags)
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
    files = attempt.keep_all(folder, ".", but={*request.files, _OUTPUT})
    return compiled.replace(files=files, cost=cost)


def lower_source(request: LowerRequest, attempt: Attempt) -> Lowered:
    folder, output = attempt.lay_out(request.files, "compile"), attempt.scratch / "lowered.mlirbc"
    phase = ("--compile-to=input", "--emit-mlir-bytecode", "-o", f"../{output.name}")
    ended = _run_compiler(_arguments(request, attempt, folder, *phase), attempt, folder)
    require_success(ended, output)
    cost = CompileCost(seconds=ended.seconds, peak_memory=ended.peak_memory)
    return Lowered(digest=attempt.keep(output), cost=cost)


def reproduce_crash(request: ReproduceRequest, attempt: Attempt) -> Answer:
    """In a call of its own, since asking for a reproducer can itself change how a crash goes."""
    folder = attempt.lay_out(request.files, "compile")
    path = attempt.scratch / _REPRODUCER
    asking = ("-o", _OUTPUT, f"--mlir-pass-pipeline-crash-reproducer=../{_REPRODUCER}")
    try:
        _run_compiler(_arguments(request, attempt, folder, *asking), attempt, folder)
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
    with suppress(FileNotFoundError):
        if path.stat().st_size:
            return Answer(files={f"crash/{_REPRODUCER}": attempt.keep(path)})
    return Answer()


def _arguments(request: CompilerRequest, attempt: Attempt, folder: Path, *more: str) -> list[str]:
    is_small = (folder / request.source).stat().st_size < _THREADS_PAY_FROM
    flags = request.flags
    if request.toolchain:
        flags = tuple(respelled(flag, known_flags(attempt.toolchain)) for flag in flags)
    return [
        request.source_argument,
        *flags,
        *more,
        *["--mlir-disable-threading"] * is_small,
    ]


def _resume(
    lowered: Lowered, arguments: Sequence[str], attempt: Attempt, folder: Path
) -> ToolExit | None:
    """None if that fails: a failure must be the one that the recorded command gives."""
    source = str(attempt.lay_out({"input.mlirbc": lowered.digest}, "lowered") / "input.mlirbc")
    try:
        ended = _run_compiler([source, "--compile-from=input", *arguments[1:]], attempt, folder)
        if not ended.status:
            return ended
    except TaskFailedError as error:
        if error.failure.code is not Fault.CRASH:
            raise
    attempt.log = ""
    return None


def _run_compiler(arguments: Sequence[str], attempt: Attempt, folder: Path) -> ToolExit:
    command = [str(attempt.toolchain.compiler), *arguments]
    try:
        return attempt.run_tool("The compiler", command, folder, readable=[attempt.toolchain.root])
    except TaskFailedError as error:
        if error.failure.code is not Fault.CRASH:
            raise
        frames, death = crash_frames(attempt.log), error.failure.message.removesuffix(".")
        message = (
            f"{death}{f' in {frames[0]}' if frames else ''}. That is a bug in IREE: report it."
        )
        raise failed(Fault.CRASH, message, " ← ".join(frames)) from None


def _dispatches(attempt: Attempt) -> int | None:
    with suppress(FileNotFoundError), attempt.open_made(attempt.scratch / _COUNTS) as file:
        if counted := re.search(rb'"dispatch-count": (\d{1,9})', file.read(_LONGEST_LISTING)):
            return int(counted[1])
    return None


def require_success(ended: ToolExit, made: Path) -> None:
    """Only a diagnostic about the source shows that another try would fail in the same way."""
    status, output = ended.status, ended.output
    if status and (number := linker_signal(output)):
        raise TaskFailedError(death_of("The linker", -number))
    if status or not made.is_file():
        problem = compiler_problem(output) or f"The compiler exited with {status} and no module."
        if re.search(r"""['"`]mhlo[.'"`]""", problem):
            problem += "\nIREE no longer reads MHLO. Import the model again, which gives StableHLO."
        if re.search(r"dense_resource<.*xf64>}> : \(\) -> tensor<\S*f32>", output):
            problem += "\nIREE cannot demote this model's f64 weights. Export it with f32."
        code = Fault.DIAGNOSTIC if status == 1 and is_diagnostic(output) else Fault.REFUSED
        raise failed(code, problem, compiler_cause(output))


def describe_module(
    path: Path, attempt: Attempt, declared: Sequence[Function] = (), flags: Sequence[str] = ()
) -> Compiled:
    """Keep a module, with what it says of itself."""
    # Through a file, because a large module's listing would not survive the log's limit.
    listing = attempt.scratch / "module.listing"
    command = [str(attempt.toolchain.tool("iree-dump-module")), f"./{path.name}"]
    status, output, *_ = attempt.run_tool(
        "The module reader", command, path.parent, stdout=listing, readable=[attempt.toolchain.root]
    )
    if status:
        raise failed(
            Fault.REFUSED,
            f"{path.name} is not a whole module for IREE {attempt.toolchain.version} "
            f"({runtime_problem(output)}). Compile it again with that release.",
        )
    with attempt.open_made(listing) as file:
        dump = file.read(_LONGEST_LISTING).decode(errors="replace")
    digest, conversions = attempt.keep(path), type_conversions(flags)
    # Only the torch ABI gives each function an asynchronous twin.
    convert = Function.converted_inside if "$async(" in dump else Function.converted
    functions = functions_in(dump, [convert(function, conversions) for function in declared])
    code = code_in_module(attempt.blobs.path(digest))
    defects = tuple(f.defect for f in functions if f.defect)
    return Compiled(digest=digest, functions=functions, code=code, warnings=defects)
