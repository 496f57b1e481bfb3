"""An explanation as a folder: the small program, a script that shows its fault, and an issue."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import tomlkit

from ireefleet.reports.files import Member, Reader
from ireefleet.reports.reproducer import Reproducer
from ireefleet.reports.reproducer.running import RunScript, expected_file
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.base.text import printable, shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.backends import CompileTarget
from ireefleet_jobs.iree.flags import COMPILE_ONE_DISPATCH, with_file
from ireefleet_jobs.protocol.building import CompileRequest, ImportRequest
from ireefleet_jobs.protocol.calls import ModuleCall, parameter_files, spell_input
from ireefleet_jobs.protocol.records import TaskRecord
from ireefleet_jobs.results.causes import cause_of
from ireefleet_jobs.results.explanation import Explanation, name_of
from ireefleet_jobs.results.report import AttemptLog, Result
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.sources import IgnoredOutput, NamedBuffer, Opener, PassedOutput
from ireefleet_jobs.workflows.explain.failed_result import FailedResult

_HEADING = """#!/bin/sh
# Exits with 1 while the fault is there, with 0 once it is fixed, and with 2 if it cannot tell.
case $0 in */*) cd "${0%/*}" || exit 2 ;; esac"""
_TOOLS = re.compile(
    r"(?:^|&& |timeout \S+ |\.py \d+ )(iree-[a-z-]+|python3|timeout)(?= )", re.MULTILINE
)
DISPATCH_FILE = "dispatch.mlir"
_LONGEST_SOURCE, _LONGEST_LOG, _MOST_ELEMENTS = 12_000, 4000, 64
_SIGNS_OF_NO_MEMORY = ("It used more than", "RESOURCE_EXHAUSTED", "bad_alloc", "out of memory")
_UNCONFIRMED = (
    "**No operation was confirmed to be at fault. Make sure that IREE is, before you file this.**"
)
_WHAT_HAPPENS = {
    "mismatch": "gives wrong values",
    "disagreed": "gives other values than another target",
    "error": "fails at {step}",
    "crash": "crashes at {step}",
    "timeout": "hangs at {step}",
    "out_of_memory": "runs out of memory at {step}",
}


class ExplanationFolder:
    def __init__(
        self,
        explanation: Explanation,
        failed: FailedResult,
        work: Sequence[TaskRecord],
        logs: Sequence[AttemptLog],
    ) -> None:
        self._explanation, self._failed, self._logs = explanation, failed, logs
        self._result = failed.result
        failure = failed.failure
        if tuple(explanation.tasks) != failed.task_ids:
            failure = work[-1].answer.failure
            assert failure
            self._result = self._result.replace(outcome=failure.outcome, files={}, timing=None)
        if failure:  # Its advice is for our user, and the folder is for IREE's maintainers.
            self._result = self._result.replace(message=failure.description)
        self._reproducer = Reproducer(self._result, work, logs, failed.program.limits)
        self._import: ImportRequest | None = self._reproducer.importing
        self._compile: CompileRequest | None = self._reproducer.compiling

    def digests(self) -> set[Digest]:
        dispatch = self._explanation.dispatch
        return self._reproducer.digests() | ({dispatch} if dispatch else set())

    def members(self, read: Reader, open: Opener) -> Iterator[Member]:
        assert self._import
        building, running, closing = self._reproducer.commands(open)
        yield "repro.sh", [self._script(building, running, closing).encode()]
        yield "README.txt", [self._reproducer.readme().encode()]
        yield from self._reproducer.files(read, open)
        if self._explanation.dispatch:
            yield DISPATCH_FILE, read(self._explanation.dispatch)
        run_script = self._reproducer.run_script(open)
        job = job_file_text(self._failed, self._import, self._compile, run_script)
        yield "job.toml", [job.encode()]
        issue = issue_text(
            self._explanation,
            self._result,
            commands=[*building, *running],
            dispatch_command=self._dispatch_command(),
            compiling=self._compile,
            run_script=run_script,
            logs=self._logs,
            open=open,
        )
        yield "issue.md", [issue.encode()]

    def _script(self, building: list[str], running: list[str], closing: list[str]) -> str:
        tools = dict.fromkeys(_TOOLS.findall("\n".join([*building, *running])))
        lines = [_HEADING]
        lines += (
            f"command -v {tool} >/dev/null || {{ echo '{tool} is not on the PATH.'; exit 2; }}"
            for tool in tools
        )
        if any(each.startswith(("python3 check.py", "python3 calls.py")) for each in running):
            lines.append("python3 -c 'import numpy' || exit 2")
        # Where a later command shows the fault, the failure of an earlier one is another fault.
        is_judged_after = self._result.outcome == Outcome.MISMATCH and len(running) > 1
        earlier = len(building) + is_judged_after if self._result.step == Step.VERIFY else 0
        commands = [*building, *running]
        lines.append("failed() {\n  status=$?\n  printf '%s\\n' \"$said\"")
        if test := recognition(self._result, self._logs):
            lines += [f"  {test}", "  echo 'It fails, but in another way.'"]
        else:
            lines.append("  echo 'It fails, but nothing shows whether this is the same fault.'")
        lines += ["  exit 2\n}", "set -x"]
        lines += (f"{each} || exit 2" for each in commands[:earlier])
        lines += (  # A trace of the assignment would print all that was said once more.
            f"{{ said=$(exec 2>&1; {each}) || failed; }} 2>/dev/null" for each in commands[earlier:]
        )
        return "\n".join([*lines, *closing, ""])

    def _dispatch_command(self) -> str:
        if not (self._explanation.dispatch and self._compile):
            return ""
        arguments = [DISPATCH_FILE, *self._compile.flags, COMPILE_ONE_DISPATCH, "-o", "/dev/null"]
        return shlex.join(["iree-compile", *arguments])


def recognition(result: Result, logs: Sequence[AttemptLog]) -> str:
    """Give a line of shell that exits with 1 if a failure is this one, or none if none could tell.

    A missing file, package or flag must not count as the fault.
    """
    signs: Sequence[str] = ()
    match result.outcome:
        case Outcome.CRASH:
            return '[ "$status" -gt 128 ] && exit 1'
        case Outcome.TIMEOUT:
            return '[ "$status" = 124 ] && exit 1'
        case Outcome.MISMATCH | Outcome.DISAGREED:
            signs = ["[FAILED]"]
        case Outcome.OUT_OF_MEMORY:
            signs = _SIGNS_OF_NO_MEMORY
        case Outcome.ERROR:
            printed = "\n".join(each.log for each in logs if each.log)
            phrases = map(str.strip, re.split(r"\b[TN_]\b|…", cause_of(result.summary)))
            signs = sorted((each for each in phrases if each and each in printed), key=len)[-1:]
            is_silent = not any(each.log for each in logs if each.step == Step.COMPILE)
            if not signs and result.step == Step.COMPILE and is_silent:
                # The compiler said nothing, so the last words are the shell's trace of its command.
                return "case $said in *' -o ../module.vmfb') exit 1 ;; esac"
    patterns = "|".join(f"*{shlex.quote(sign)}*" for sign in signs)
    return f"case $said in {patterns}) exit 1 ;; esac" if signs else ""


def issue_text(
    explanation: Explanation,
    result: Result,
    *,
    commands: Sequence[str],
    dispatch_command: str,
    compiling: CompileRequest | None,
    run_script: RunScript | None,
    logs: Sequence[AttemptLog],
    open: Opener,
) -> str:
    """`result` is that of the small program."""
    happens = _WHAT_HAPPENS[result.outcome].format(step=result.step)
    failed = _code(shorten(explanation.ops, 100)) if explanation.ops else "A program"
    kind = (result.device_id or "").partition("/")[2].partition("/")[0] or result.target
    if " + " in explanation.ops and all(each.message for each in explanation.culprits):
        failed = f"Each of {failed.replace(' + ', ', ')}"
    blocks = [f"# {failed} {happens} on {_code(kind)}", "### What happened?"]
    if not (explanation.culprits and explanation.confirmed):
        blocks.insert(1, _UNCONFIRMED)
    blocks.append(_fenced(result.message))
    if explanation.culprits:
        found = (f"- {_code(name_of(each))}" for each in explanation.culprits[:20])
        blocks += [f"In the original model, {_code(result.program)}, this is:", "\n".join(found)]
    if explanation.reference and explanation.confirmed:
        blocks.append(f"The expected values are those of {explanation.reference}.")
    if explanation.message:
        blocks.append(explanation.message.partition("\n")[0])

    blocks.append("### Steps to reproduce your issue")
    if compiling:
        blocks += _source(f"source/{compiling.source}", compiling.files[compiling.source], open)
    script = "\n".join(commands)
    for name, values in _small_tensors(run_script, open) if run_script else ():
        script = re.sub(rf"=@{name}\b", f"='{values}'", script)
    blocks.append(_fenced(script, "sh"))
    if re.search(r"=@|python3|--parameters", script):
        blocks.append("The files that it reads are in the attached zip.")
    if explanation.dispatch:
        blocks += ["One dispatch alone fails in the same way:", _fenced(dispatch_command, "sh")]
        blocks += _source(DISPATCH_FILE, explanation.dispatch, open)
    if log := next((each.log for each in reversed(logs) if each.step == result.step), ""):
        blocks += ["It prints:", _fenced(shorten(log.strip(), _LONGEST_LOG))]

    component = (
        "Runtime, or the compiler" if result.outcome == "crash" and run_script else "Compiler"
    )
    blocks += ["### What component(s) does this issue relate to?", component]
    versions = f"IREE {result.toolchain}. It was first seen with code for {result.arch or kind}."
    blocks += ["### Version information", _fenced(versions)]
    return printable("\n\n".join(blocks)) + "\n"


def _source(name: str, digest: Digest, open: Opener) -> list[str]:
    with open(digest) as file:
        head = file.read(_LONGEST_SOURCE + 1)
    if len(head) > _LONGEST_SOURCE or b"\0" in head:
        return [f"{_code(name)} is too long to show. Attach this folder as a zip."]
    return [f"{_code(name)}:", _fenced(head.decode(errors="replace").strip(), "mlir")]


def _small_tensors(script: RunScript, open: Opener) -> Iterator[tuple[str, str]]:
    """The files whose values can stand in the command itself."""
    for call in script.calls:
        tensors = {name: tensor for name, (tensor, _) in call.input_files().items()}
        for index, each in enumerate(call.call.expect or ()):
            if not isinstance(each, IgnoredOutput):
                tensors[expected_file(call, index)] = each
        for name, tensor in tensors.items():
            if 0 < tensor.type.count <= _MOST_ELEMENTS and tensor.type.dtype.kind != "complex":
                yield name, show_values(tensor.load(open))


def _longest_run_of_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max(3, _longest_run_of_backticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _code(text: str) -> str:
    ticks = "`" * (_longest_run_of_backticks(text) + 1)
    text = " ".join(text.split())
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def job_file_text(
    failed: FailedResult,
    importing: ImportRequest,
    compiling: CompileRequest | None,
    running: RunScript | None,
) -> str:
    flags = compiling.flags if compiling else failed.flags
    target: dict[str, Any] = {
        "device": CompileTarget.of(failed.target.device, None, flags).backend.kind,
        "flags": [with_file(flag, lambda path: f"source/{path}") for flag in flags],
        "toolchain": failed.target.toolchain,
        "run": failed.result.step == Step.VERIFY,
    }
    if failed.target.emulate:
        target["emulate"] = True
    source = f"source/{compiling.source}" if compiling else f"model/{importing.model.name}"
    program: dict[str, Any] = {"name": failed.program.name, "source": source}
    if running:
        execution, tolerance = running.verify.execution, running.tolerance
        scopes = (each.scope for each in execution.parameters)
        if archives := dict(zip(scopes, parameter_files(execution), strict=True)):
            program["parameters"] = archives
        buffers: dict[str, str] = {}
        calls = [_call(each, running, buffers) for each in running.calls]
        case = calls[0] if len(calls) == 1 else {"calls": calls}
        case |= {"buffers": buffers} if buffers else {}
        stated = tolerance.model_dump(include={"rtol", "atol"}, exclude_none=True)
        program["case"] = [case | stated]
    limits = failed.program.limits.model_dump(exclude={"device_timeout"})
    return tomlkit.dumps({"limits": limits, "target": [target], "program": [program]})


def _call(call: ModuleCall, running: RunScript, buffers: dict[str, str]) -> dict[str, Any]:
    """Write a call as a job file states it, and add the named buffers that it takes."""
    inputs: list[object] = []
    for given, encoded in zip(call.call.inputs, call.encoded(running.open)["inputs"], strict=True):
        if isinstance(given, PassedOutput):
            inputs.append({"output": given.output, "call": given.call})
        elif isinstance(given, NamedBuffer):
            buffers[given.name] = spell_input(encoded, {})
            inputs.append({"buffer": given.name})
        else:
            inputs.append(spell_input(encoded, {}))
    table = {"function": call.built.name, "inputs": inputs}
    if call.call.expect is not None:
        table["expect"] = [
            "(ignored)"
            if isinstance(each, IgnoredOutput)
            else f"{each.type}=@{expected_file(call, index)}"
            for index, each in enumerate(call.call.expect)
        ]
    return table
