"""Ask a compiler which architectures it knows. That differs between releases and builds."""

import uuid
from collections.abc import Sequence

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.devices.inventory import KnownArch
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.protocol.steps.probe import Probed, ProbeRequest
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import compiler_problem
from ireefleet_workers.base.module_info import EMPTY_PROGRAM, code_in
from ireefleet_workers.children.watchdog import TaskFailedError, failed


def run(request: ProbeRequest, attempt: Attempt) -> Probed:
    return Probed(known=first_known(request.kind, request.candidates, attempt))


def first_known(kind: str, candidates: Sequence[str], attempt: Attempt) -> KnownArch | None:
    backend, toolchain = BACKENDS[kind], attempt.toolchain
    for name in candidates:
        (folder := attempt.scratch / uuid.uuid4().hex).mkdir(parents=True)
        (folder / "empty.mlir").write_text(EMPTY_PROGRAM)
        flags = [*backend.device_flags, f"{backend.arch_flag}={name}", "--compile-to=preprocessing"]
        command = [str(toolchain.compiler), "empty.mlir", *flags]
        # Of an unknown one, IREE leaves the target blank, complains, or crashes.
        try:
            ended = attempt.run_tool(
                "The compiler",
                command,
                folder,
                readable=[toolchain.root],
                environment=toolchain.environment,
            )
        except TaskFailedError as error:
            if error.failure.code is not Fault.CRASH:
                raise
            continue
        if code := next((each for each in code_in(ended.output) if each.arch), None):
            return KnownArch(name=name, code=code)
        if ended.status and name not in ended.output:
            raise failed(Fault.REFUSED, compiler_problem(ended.output) or "The compiler failed.")
    return None
