"""The job file of an explanation's folder, for `run` and `bisect`."""

from typing import Any

import tomlkit

from ireefleet.reports.reproducer.running import RunScript, expected_file
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.iree.flags import with_file
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.protocol.steps.compile import CompileRequest
from ireefleet_jobs.protocol.steps.importing import ImportRequest
from ireefleet_jobs.protocol.stock_calls import StockCall, parameter_files
from ireefleet_jobs.tensors.sources import IgnoredOutput


def job_file_text(
    subject: Subject,
    importing: ImportRequest,
    compiling: CompileRequest | None,
    running: RunScript | None,
) -> str:
    flags = compiling.flags if compiling else subject.flags
    target: dict[str, Any] = {
        "device": CompileTarget.of(subject.target.device, None, flags).backend.kind,
        "flags": [with_file(flag, lambda path: f"source/{path}") for flag in flags],
        "toolchain": subject.target.toolchain,
        "run": subject.result.step == Step.VERIFY,
    }
    if subject.target.emulate:
        target["emulate"] = True
    source = f"source/{compiling.source}" if compiling else f"model/{importing.model.name}"
    program: dict[str, Any] = {"name": subject.program.name, "source": source}
    if running:
        execution, tolerance = running.verify.execution, running.tolerance
        scopes = (each.scope for each in execution.parameters)
        if archives := dict(zip(scopes, parameter_files(execution), strict=True)):
            program["parameters"] = archives
        calls = [_call(each, running) for each in running.calls]
        case = calls[0] if len(calls) == 1 else {"calls": calls}
        stated = tolerance.model_dump(include={"rtol", "atol"}, exclude_none=True)
        program["case"] = [case | stated]
    limits = subject.program.limits.model_dump(exclude={"device_timeout"})
    return tomlkit.dumps({"limits": limits, "target": [target], "program": [program]})


def _call(call: StockCall, running: RunScript) -> dict[str, Any]:
    _, *flags = call.input_flags(running.open)
    table = {"function": call.built.name, "inputs": [f.removeprefix("--input=") for f in flags]}
    if call.call.expect is not None:
        table["expect"] = [
            "(ignored)"
            if isinstance(each, IgnoredOutput)
            else f"{each.type}=@{expected_file(call, index)}"
            for index, each in enumerate(call.call.expect)
        ]
    return table
