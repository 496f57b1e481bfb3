"""Run the known-good suite on a device."""

import os
import threading
import uuid
from contextlib import closing
from importlib import resources
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.base.value import Digest, digest_of
from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.protocol.device_check import DeviceChecked, DeviceCheckRequest
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import require_success
from ireefleet_workers.base.software import installed_toolchain
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.known_good.cases import fault_in, suite_calls
from ireefleet_workers.sessions import open_session
from ireefleet_workers.sessions.session import ModuleCalls
from ireefleet_workers.steps.attached_probe import probe_attached
from ireefleet_workers.steps.probe import first_known

SUITE = resources.files("ireefleet_workers.known_good") / "suite.mlir"


_COMPILER_PATIENCE = 120
_COMPILING: dict[tuple[str, ...], threading.Lock] = {}
"""By flags, so that a node's GPUs, which are checked together, share one compile."""


def run(request: DeviceCheckRequest, attempt: Attempt) -> DeviceChecked:
    if not attempt.attached:
        return _check(request, attempt)
    found = probe_attached(attempt)
    try:
        checked = DeviceChecked() if request.only_probes else _check(request, attempt)
    except TaskFailedError as error:
        if error.failure.code is not Fault.UNSUPPORTED:  # It may suit other toolchains.
            raise
        checked = DeviceChecked(not_run=f"The known-good suite cannot run on it. {error}")
    return checked.replace(found=found)


def _check(request: DeviceCheckRequest, attempt: Attempt) -> DeviceChecked:
    assert attempt.device
    if pid := attempt.pool.stuck_on(attempt.card):
        problem = f"Process {pid} is stuck in its driver, and cannot be ended. Reset the GPU."
        raise failed(Fault.REFUSED, problem)
    if request.of_the_node and not attempt.prebuilt:
        require_sound_compiler(attempt)
    try:
        if not (module := _suite_for(attempt.device, attempt)):
            return DeviceChecked(not_run="The bundle has no known-good suite for it.")
    except TaskFailedError as error:
        if error.failure.code is Fault.TIME_LIMIT:  # The machine is busy. The device is untried.
            raise failed(Fault.NODE_ERROR, error.failure.message) from None
        if not error.failure.is_programs:
            raise
        require_sound_compiler(attempt)
        return DeviceChecked(not_run=f"The known-good suite does not compile for it: {error}")
    with closing(open_session(attempt)) as session:
        session.load(ModuleCalls(module, (), *suite_calls()))
        made = session.call(attempt.child_limits("The runner")).tensors
    outputs = [each.read_bytes() if isinstance(each, Path) else each for each in made]
    if fault := fault_in(outputs):
        raise failed(Fault.WRONG_OUTPUT, f"{fault}.")
    return DeviceChecked()


def require_sound_compiler(attempt: Attempt) -> None:
    """A compiler that cannot build the known-good suite for a plain CPU is the node's fault."""
    try:
        _compile(attempt, CompileTarget.of("cpu", os.uname().machine, ()).compiler_flags(None))
    except TaskFailedError as error:
        if error.failure.code is Fault.TIME_LIMIT:
            raise failed(Fault.NODE_ERROR, error.failure.message) from None
        if not error.failure.is_programs:
            raise
        evidence = f"Its compiler cannot build the known-good suite: {error}"
        raise failed(Fault.NODE_UNSOUND, evidence) from None


def _compile(attempt: Attempt, flags: tuple[str, ...]) -> Path:
    (folder := attempt.scratch / uuid.uuid4().hex).mkdir(parents=True)
    (folder / "suite.mlir").write_text(SUITE.read_text())
    command = [str(installed_toolchain().compiler), "suite.mlir", *flags, "-o", "suite.vmfb"]
    ended = attempt.run_tool("The compiler", command, folder, seconds=_COMPILER_PATIENCE)
    require_success(ended, folder / "suite.vmfb")
    return folder / "suite.vmfb"


def _suite_for(device: Device, attempt: Attempt) -> Digest | None:
    if attempt.prebuilt:
        path = attempt.prebuilt.suite_for(device)
        return _hold(attempt.as_file(path.read_bytes()), attempt) if path else None
    compile_target = CompileTarget.of(device.kind, None, ())
    flags = compile_target.compiler_flags(
        device, first_known(device.kind, compile_target.candidates(device), attempt)
    )
    with _COMPILING.setdefault(flags, threading.Lock()):
        return _module(attempt, flags)


def _hold(path: Path, attempt: Attempt) -> Digest:
    attempt.held.append(digest := attempt.blobs.adopt(path))
    return digest


def _module(attempt: Attempt, flags: tuple[str, ...]) -> Digest:
    """Compiled here and kept, so that a check needs nothing from another node."""
    toolchain, source = installed_toolchain(), SUITE.read_text()
    key = digest_of(repr((toolchain.fingerprint, source, flags)).encode()).removeprefix("sha256:")
    note = attempt.scratch.parent.with_name("known-good") / key
    if note.exists() and attempt.hold(digest := note.read_text()):
        return digest
    digest = _hold(_compile(attempt, flags), attempt)
    note.parent.mkdir(exist_ok=True)
    (attempt.scratch / "note").write_text(digest)
    (attempt.scratch / "note").replace(note)
    return digest
