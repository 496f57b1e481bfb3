"""Run the known-good suite on a device."""

from importlib import resources

from ireefleet_jobs.answers import Checked
from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.targets import Aim
from ireefleet_jobs.tasks import CheckRequest
from ireefleet_jobs.value import Digest, digest_of
from ireefleet_workers.children.warm import RUNNER
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.diagnostics import compiler_problem, runtime_problem
from ireefleet_workers.known_good.cases import fault_in, request_for
from ireefleet_workers.software import installed_toolchain
from ireefleet_workers.steps.attempt import Attempt

SUITE = resources.files("ireefleet_workers.known_good") / "suite.mlir"


def check_device(_: CheckRequest, attempt: Attempt) -> Checked:
    assert attempt.device
    try:
        module = _module(
            attempt, Aim.of(attempt.device.kind, None, ()).compiler_flags(attempt.device)
        )
    except TaskFailedError as error:
        if error.failure.from_outside:
            raise
        return Checked(not_run=f"The known-good suite does not compile for it: {error}")
    request, buffers = request_for(str(attempt.blobs.path(module)), attempt.device.uri)
    reply, outputs = attempt.ask(RUNNER, attempt.allowance("The runner"), request, buffers)
    if "error" in reply:
        raise failed(Outcome.ERROR, f"The runtime refused it: {runtime_problem(reply['error'])}.")
    if fault := fault_in(outputs):
        raise failed(Outcome.MISMATCH, f"{fault}.")
    return Checked()


def _module(attempt: Attempt, flags: tuple[str, ...]) -> Digest:
    """Compiled here and kept, so that a check needs nothing from another node."""
    toolchain, source = installed_toolchain(), SUITE.read_text()
    key = digest_of(repr((toolchain.fingerprint, source, flags)).encode()).removeprefix("sha256:")
    note = attempt.scratch.parent.with_name("known-good") / key
    if note.exists() and attempt.hold(digest := note.read_text()):
        return digest
    attempt.scratch.mkdir(parents=True)
    (attempt.scratch / "suite.mlir").write_text(source)
    command = [str(toolchain.compiler), "suite.mlir", *flags, "-o", "suite.vmfb"]
    status, output, *_ = attempt.run_tool("The compiler", command, attempt.scratch)
    if status:
        raise failed(Outcome.ERROR, compiler_problem(output))
    attempt.held.append(digest := attempt.blobs.adopt(attempt.scratch / "suite.vmfb"))
    note.parent.mkdir(exist_ok=True)
    (attempt.scratch / "note").write_text(digest)
    (attempt.scratch / "note").replace(note)
    return digest
