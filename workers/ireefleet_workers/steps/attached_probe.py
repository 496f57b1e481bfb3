"""Find out what a board or an emulator is: its machine, and the features of its CPU."""

import re

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.iree.toolchains import CPU_TOOL
from ireefleet_workers.attached.devices import unprobed_device
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.sessions.hosts import host_of
from ireefleet_workers.sessions.runtimes import runtime_for

_BASELINES = {
    "x86_64": frozenset({"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2", "x87"}),
    "aarch64": frozenset({"fp-armv8", "neon"}),
    "riscv64": frozenset({"m", "a", "f", "d", "c"}),
}
"""What every Linux machine of the kind has."""
_TELLING_FEATURES = {"sse3": "x86_64", "dotprod": "aarch64"}
_NOT_FOR_CODE = re.compile(r"sme|amx")
"""Units that a kernel must switch on first. Code uses them only where a job asks for them."""


def probe_attached(attempt: Attempt) -> Device:
    """It becomes the attempt's device."""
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
    """Those that IREE's runtime knows. With no tool to ask, only plain code will fit."""
    try:
        host = host_of(attempt, runtime_for(attempt, None))
        _, printed = host.run([CPU_TOOL], attempt.child_limits(CPU_TOOL), {})
    except TaskFailedError as error:
        if error.failure.code is not Fault.UNSUPPORTED:
            raise
        return {}
    pairs = re.findall(r"^([\w.-]{1,40}) +([01])$", printed, re.MULTILINE)
    return {name: bit == "1" for name, bit in pairs}
