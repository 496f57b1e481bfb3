"""Get MLIR's own reproducer of a compiler's crash."""

from contextlib import suppress

from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.steps.reproduce import ReproduceRequest
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import MODULE_FILE, compiler_arguments, run_compiler
from ireefleet_workers.children.watchdog import TaskFailedError

_REPRODUCER = "reproducer.mlir"


def run(request: ReproduceRequest, attempt: Attempt) -> Answer:
    """In a call of its own, since asking for a reproducer can itself change how a crash goes."""
    folder = attempt.lay_out(request.files, "compile")
    path = attempt.scratch / _REPRODUCER
    asking = ("-o", MODULE_FILE, f"--mlir-pass-pipeline-crash-reproducer=../{_REPRODUCER}")
    try:
        run_compiler(compiler_arguments(request, attempt, folder, *asking), attempt, folder)
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
    with suppress(FileNotFoundError):
        if path.stat().st_size:
            return Answer(files={f"crash/{_REPRODUCER}": attempt.keep(path)})
    return Answer()
