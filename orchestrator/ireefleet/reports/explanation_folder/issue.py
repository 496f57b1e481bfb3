"""An explanation as the text of an issue for IREE's tracker."""

import re
from collections.abc import Iterator, Sequence

from ireefleet.reports.reproducer.running import RunScript, expected_file
from ireefleet_jobs.base.text import printable, shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.steps.compile import CompileRequest
from ireefleet_jobs.results.explanation import Explanation
from ireefleet_jobs.results.explanation_text import name_of
from ireefleet_jobs.results.report import AttemptLog, Result
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.sources import IgnoredOutput, Opener

DISPATCH_FILE = "dispatch.mlir"
_LONGEST_SOURCE, _LONGEST_LOG, _MOST_ELEMENTS = 12_000, 4000, 64
_UNCONFIRMED = (
    "**No operation was confirmed to be at fault. Make sure that IREE is, before you file this.**"
)
_ADVICE = re.compile(r"\nIf such differences are expected.*| That is a bug in IREE: report it\.")
"""What a message says to our user, and not to IREE's maintainers."""
_WHAT_HAPPENS = {
    "mismatch": "gives wrong values",
    "disagreed": "gives other values than another target",
    "error": "fails at {step}",
    "crash": "crashes at {step}",
    "timeout": "hangs at {step}",
    "out_of_memory": "runs out of memory at {step}",
}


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
    subject = _code(shorten(explanation.ops, 100)) if explanation.ops else "A program"
    kind = (result.device_id or "").partition("/")[2].partition("/")[0] or result.target
    if " + " in explanation.ops and all(each.message for each in explanation.culprits):
        subject = f"Each of {subject.replace(' + ', ', ')}"
    blocks = [f"# {subject} {happens} on {_code(kind)}", "### What happened?"]
    if not (explanation.culprits and explanation.confirmed):
        blocks.insert(1, _UNCONFIRMED)
    blocks.append(_fenced(_ADVICE.sub("", result.message)))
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
    ticks, text = "`" * (_longest_run_of_backticks(text) + 1), " ".join(text.split())
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"
