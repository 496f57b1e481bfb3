"""Compile one source for one target."""

import errno
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ireefleet_jobs.flags import type_conversions
from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.tasks import Compiled, CompileRequest
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.diagnostics import compiler_problem, crash_site, runtime_problem
from ireefleet_workers.modules import code_in_module, functions_in
from ireefleet_workers.software import installed_toolchain
from ireefleet_workers.steps.attempt import Attempt

_OUTPUT = "module.vmfb"
_THREADS_PAY_FROM = 64 << 10
"""Bytes of source. Below that, the compiler's threads cost more than they save."""
_NOT_THE_PROGRAMS_FAULT = re.compile(r"No space left|Cannot allocate|Too many open|unavailable")


def compile_module(request: CompileRequest, attempt: Attempt) -> Compiled:
    folder = attempt.lay_out(request.files, "compile")
    try:
        _run_compiler(request, attempt, folder)
        compiled = describe_module(folder / _OUTPUT, attempt, request.functions, request.flags)
    except TaskFailedError as error:
        compiled = Compiled(failure=error.failure)
    # Whatever else the compiler wrote was asked for, by `keep_ir` or by a flag.
    return compiled.replace(files=attempt.keep_all(folder, ".", but={*request.files, _OUTPUT}))


def _run_compiler(request: CompileRequest, attempt: Attempt, folder: Path) -> None:
    # The source's path ends up in the module, so the compiler sees only a stable, relative name.
    source = f"./{request.source}" if request.source.startswith(("-", "@")) else request.source
    command = [str(installed_toolchain().compiler), source, *request.flags, "-o", _OUTPUT]
    if request.keep_phases:
        command.append("--dump-compilation-phases-to=phases")
    if (folder / source).stat().st_size < _THREADS_PAY_FROM:
        command.append("--mlir-disable-threading")
    try:
        status, output = attempt.run_tool("The compiler", command, folder)
    except TaskFailedError as error:
        if error.failure.outcome is not Outcome.CRASH or error.failure.from_outside:
            raise
        site = crash_site(attempt.log)
        message = error.failure.message.removesuffix(".") + (f" in {site}." if site else ".")
        raise failed(Outcome.CRASH, f"{message} That is a bug in IREE: report it there.") from None
    if status and os.strerror(errno.ENOSPC) in output and shutil.disk_usage(folder).free < 1 << 30:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if status or not (folder / _OUTPUT).is_file():
        problem = compiler_problem(output) or f"The compiler exited with {status} and no module."
        if re.search(r"""['"`]mhlo[.'"`]""", problem):
            problem += "\nIREE no longer reads MHLO. Import the model again, which gives StableHLO."
        if re.search(r"dense_resource<.*xf64>}> : \(\) -> tensor<\S*f32>", output):
            problem += "\nIREE cannot demote this model's f64 weights. Export it with f32."
        raise failed(Outcome.ERROR, problem, repeatable=not _NOT_THE_PROGRAMS_FAULT.search(output))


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
