"""Run the known-good suite on a device. A board or an emulator is probed first."""

import os
import re
import threading
import uuid
from contextlib import closing
from importlib import resources
from pathlib import Path

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.base.value import Digest, digest_of
from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.iree.backends import CompileTarget, Vulkan
from ireefleet_jobs.iree.toolchains import CPU_TOOL
from ireefleet_jobs.protocol.running import DeviceChecked, DeviceCheckRequest
from ireefleet_workers.attached.devices import unprobed_device
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import require_success
from ireefleet_workers.base.software import installed_toolchain
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.known_good.cases import fault_in, suite_calls
from ireefleet_workers.sessions import open_session
from ireefleet_workers.sessions.hosts import host_of, runtime_for
from ireefleet_workers.sessions.session import ModuleCalls
from ireefleet_workers.steps.compiling import first_known

SUITE = resources.files("ireefleet_workers.known_good") / "suite.mlir"


_COMPILER_PATIENCE = 120
_COMPILING: dict[tuple[str, ...], threading.Lock] = {}
"""By flags, so that a node's GPUs, which are checked together, share one compile."""
_BASELINES = {
    "x86_64": frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "x87"}),
    "aarch64": frozenset({"fp-armv8", "neon"}),
    "riscv64": frozenset({"m", "a", "f", "d", "c"}),
}
"""What every Linux machine of the kind has."""
_TELLING_FEATURES = {"sse3": "x86_64", "dotprod": "aarch64"}
_NOT_FOR_CODE = re.compile(r"sme|amx")
"""Units that a kernel must switch on first. Code uses them only where a job asks for them."""


def run_device_check(request: DeviceCheckRequest, attempt: Attempt) -> DeviceChecked:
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
        if not error.failure.blames_program:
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
        if not error.failure.blames_program:
            raise
        evidence = f"Its compiler cannot build the known-good suite: {error}"
        raise failed(Fault.NODE_UNSOUND, evidence) from None


def _compile(attempt: Attempt, flags: tuple[str, ...]) -> Path:
    folder = attempt.scratch / uuid.uuid4().hex
    folder.mkdir(parents=True)
    (folder / "suite.mlir").write_text(SUITE.read_text())
    command = [str(installed_toolchain().compiler), "suite.mlir", *flags, "-o", "suite.vmfb"]
    ended = attempt.run_tool("The compiler", command, folder, seconds=_COMPILER_PATIENCE)
    require_success(ended, folder / "suite.vmfb")
    return folder / "suite.vmfb"


def _suite_for(device: Device, attempt: Attempt) -> Digest | None:
    if attempt.prebuilt:
        path = attempt.prebuilt.suite_for(device)
        return _hold(attempt.as_file(path.read_bytes()), attempt) if path else None
    # Vulkan's portable code, so that no fault of IREE's for one vendor's GPUs quarantines them all.
    arch = Vulkan.baseline if device.kind == Vulkan.kind else None
    compile_target = CompileTarget.of(device.kind, arch, ())
    flags = compile_target.compiler_flags(
        device, first_known(device.kind, compile_target.candidates(device), attempt)
    )
    with _COMPILING.setdefault(flags, threading.Lock()):
        return _module(attempt, flags)


def _hold(path: Path, attempt: Attempt) -> Digest:
    digest = attempt.blobs.adopt(path)
    attempt.pinned.append(digest)
    return digest


def _module(attempt: Attempt, flags: tuple[str, ...]) -> Digest:
    """Compiled here and kept, so that a check needs nothing from another node."""
    toolchain = installed_toolchain()
    source = SUITE.read_text()
    key = digest_of(repr((toolchain.fingerprint, source, flags)).encode()).removeprefix("sha256:")
    note = attempt.scratch.parent.with_name("known-good") / key
    if note.exists() and attempt.pin(digest := note.read_text()):
        return digest
    digest = _hold(_compile(attempt, flags), attempt)
    note.parent.mkdir(exist_ok=True)
    (attempt.scratch / "note").write_text(digest)
    (attempt.scratch / "note").replace(note)
    return digest


def probe_attached(attempt: Attempt) -> Device:
    """Probe an attached device, and make it the attempt's device."""
    assert attempt.attached
    assert attempt.device
    attachment, board = attempt.attached.attachment, attempt.attached.board
    device = unprobed_device(attachment, attempt.device.id.rsplit("/", 2)[0])
    facts = device.facts | (board.facts(attempt.aborted) if board else {})
    facts["machine"] = attachment.arch or facts["machine"]
    attempt.device = device.replace(facts=facts)
    listed = _features(attempt) if facts["machine"] in _BASELINES else {}
    # A board's tools know better than its kernel, which may run them through an emulator.
    told = (machine for feature, machine in _TELLING_FEATURES.items() if feature in listed)
    if (machine := next(told, facts["machine"])) not in _BASELINES:
        raise failed(
            Fault.DEVICE_ERROR,
            f"{attachment.name} is {machine[:40]!r}, and only {', '.join(_BASELINES)} can be used.",
        )
    has = {name for name, is_there in listed.items() if is_there}
    used = {name for name in has if not _NOT_FOR_CODE.match(name)}
    used |= _BASELINES[machine] if machine == "riscv64" else set()
    changes = ",".join(f"+{name}" for name in sorted(used))
    attempt.device = device.replace(
        arch=machine,
        facts=facts | {"machine": machine, "feature_changes": changes},
        features=_BASELINES[machine] | has,
        absent_features=frozenset(listed.keys() - has) if listed else None,
    )
    return attempt.device


def _features(attempt: Attempt) -> dict[str, bool]:
    """Ask for the CPU features that IREE's runtime knows. With no tool to ask, there are none."""
    try:
        host = host_of(attempt, runtime_for(attempt, None))
        _, printed = host.run([CPU_TOOL], attempt.child_limits(CPU_TOOL), {})
    except TaskFailedError as error:
        if error.failure.code is not Fault.UNSUPPORTED:
            raise
        return {}
    pairs = re.findall(r"^([\w.-]{1,40}) +([01])$", printed, re.MULTILINE)
    return {name: bit == "1" for name, bit in pairs}
