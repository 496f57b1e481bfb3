"""Run the compiler's input phase alone."""

from ireefleet_jobs.protocol.steps.lower import Lowered, LowerRequest
from ireefleet_jobs.results.report import CompileCost
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import (
    compiler_arguments,
    require_success,
    run_compiler_quickly,
)


def run(request: LowerRequest, attempt: Attempt) -> Lowered:
    folder, output = attempt.lay_out(request.files, "compile"), attempt.scratch / "lowered.mlirbc"
    phase = ("--compile-to=input", "--emit-mlir-bytecode", "-o", f"../{output.name}")
    arguments = compiler_arguments(request, attempt, folder, *phase)
    ended = run_compiler_quickly(request, arguments, attempt, folder)
    require_success(ended, output)
    cost = CompileCost(seconds=ended.seconds, peak_memory=ended.peak_memory)
    return Lowered(digest=attempt.keep(output), cost=cost)
