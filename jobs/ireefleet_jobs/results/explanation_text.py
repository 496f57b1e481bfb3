"""Explanations as a few lines of text."""

from collections.abc import Iterator

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.results.explanation import Culprit, Drift, Explanation, Explanations
from ireefleet_jobs.tensors.deviation import UNBOUNDED

_MOST_CULPRITS = 8


def text_of(found: Explanations) -> str:
    """Those with like culprits stand together."""
    by_result = {each.result: each for each in found.explanations}
    blocks = []
    for group in found.groups:
        members = [by_result.pop(result) for result in group.results]
        if len(members) > 1:
            blocks.append(f"== {len(members)} causes come down to {group.op}")
        blocks += ("\n".join(lines_of(each)) for each in members)
    if by_result and found.groups:
        blocks.append("== With no culprit")
    blocks += ("\n".join(lines_of(each)) for each in by_result.values())
    return "\n\n".join(blocks)


def lines_of(explanation: Explanation) -> Iterator[str]:
    yield f"{explanation.label}: {explanation.kind}"
    for line in _findings(explanation):
        yield "  " + line.replace("\n", "\n  ")


def name_of(operation: Culprit | Drift) -> str:
    named = f"{operation.op} {operation.name}" if operation.name else operation.op
    return f"{named}, at {operation.location}"


def show_error(error: float) -> str:
    return "unbounded" if error >= UNBOUNDED else f"{error:.2g}"


def size_of(explanation: Explanation) -> str:
    before, compiles = explanation.ops_before, counted(explanation.compiles, "compile")
    if not explanation.confirmed:
        return f"It has {counted(before, 'operation')}, and the search took {compiles}."
    return (
        f"From {counted(before, 'operation')} to {explanation.ops_after:,} in {compiles}. "
        "The small program was run, and fails in the same way."
    )


def _findings(explanation: Explanation) -> Iterator[str]:
    if explanation.message:
        yield explanation.message
    for culprit in explanation.culprits[:_MOST_CULPRITS]:
        yield f"Culprit: {name_of(culprit)}"
        if culprit.message:
            yield f"  {culprit.message}"
    if (more := len(explanation.culprits) - _MOST_CULPRITS) > 0:
        yield f"And {counted(more, 'more culprit')}, which --json lists."
    for drift in explanation.drift:
        yield f"The error grows to {show_error(drift.error)} at {name_of(drift)}"
    if explanation.tolerance:
        options = " ".join(f"--{key} {value:g}" for key, value in explanation.tolerance.items())
        yield f"It would pass with {options}"
    yield from explanation.notes
    if explanation.ops_before:
        yield size_of(explanation)
    if explanation.others:
        others = counted(explanation.others, "more result")
        yield f"The cause is that of {others}. To explain one, add its name to the command."
    if explanation.folder:
        yield f"See {explanation.folder}"
