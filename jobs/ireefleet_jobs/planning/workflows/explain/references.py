"""What says which values are right: the model's framework, or a target that passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.base.outcomes import Outcome
from ireefleet_jobs.devices.inventory import CodeTarget, Needs, join_with_and
from ireefleet_jobs.iree.flags import name_of
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.planning.flow import FindSites, Flow
from ireefleet_jobs.planning.workflows.explain.search import Part, Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError, side_by_side
from ireefleet_jobs.planning.workflows.explain.tester import Run, Setup, stored
from ireefleet_jobs.tensors.deviation import Deviation
from ireefleet_jobs.tensors.sources import Expected, IgnoredOutput, StoredTensor, Tensor

_PLAIN_TARGETS = {
    "cpu at O0": ("cpu", "generic", ("--iree-opt-level=O0",)),
    "vmvx": ("vmvx", None, ()),
}
_SAY_WHAT_THE_PROGRAM_IS = ("--iree-input-", "--iree-parameter-import")


@dataclass(frozen=True)
class Reference:
    name: str
    setup: Setup | None = None
    """None for the framework."""

    def run(self, search: Search, part: Part) -> Flow[Run]:
        if self.setup:
            return (yield from search.run(part, self.setup))
        what = f"the values of {self.name}"
        return (
            yield from search.tester.call_framework(part.model, part.function, part.inputs, what)
        )


def framework_of(search: Search) -> Reference | None:
    frontend = search.tester.pair.frontend
    return Reference(frontend.engine) if frontend.engine else None


def trace(search: Search, reference: Reference) -> Flow[str]:
    """Learn the value of every operation. Gives the problem, if that cannot be done."""
    planner = search.planner
    part = yield from search.cut([planner.piece(planner.live, returns_all=True)])
    if isinstance(part, str):
        return part
    run = yield from reference.run(search, part)
    if run.failure:
        return run.failure.message.rpartition("accepts.\n")[2]
    if len(run.outputs) != len(part.outputs):
        return "It returns tuples."
    search.learn(part.outputs, run.outputs)
    return ""


def own_outputs(search: Search) -> tuple[StoredTensor, ...]:
    """What the failed call gave."""
    subject = search.subject
    assert subject.verify
    prefix = f"call {subject.call_index + 1} " if len(subject.verify.execution.calls) > 1 else ""
    return stored([each for each in subject.result.outputs if each.name.startswith(prefix)])


def against_the_case(
    search: Search, got: Sequence[Tensor], want: Sequence[Expected]
) -> Flow[list[Deviation]]:
    """By the case's own tolerance."""
    assert search.subject.verify
    if len(got) == len(want):
        got = [g for g, w in zip(got, want, strict=True) if not isinstance(w, IgnoredOutput)]
    checked = [each for each in want if not isinstance(each, IgnoredOutput)]
    return list((yield from search.tester.measure(got, checked, search.subject.verify.tolerance)))


def agree(search: Search, got: Sequence[Tensor], want: Sequence[Expected]) -> Flow[bool]:
    return not any(each.problem for each in (yield from against_the_case(search, got, want)))


def find_a_right_target(search: Search) -> Flow[Reference]:
    subject = search.subject
    assert subject.call
    answers = yield from side_by_side([_on_plain_target(search, name) for name in _PLAIN_TARGETS])
    ran = [each for each in answers if each]
    if subject.result.outcome == Outcome.DISAGREED:
        return (yield from _for_a_disagreement(search, ran))
    for reference, outputs in ran:
        if (yield from agree(search, outputs, subject.call.expect or ())):
            return reference
    names = join_with_and([reference.name for reference, _ in ran])
    found = f"they are also missed by {names}" if ran else "neither cpu at O0 nor vmvx can run it"
    message = (
        f"No target gives the expected outputs: {found}. So nothing says what each operation "
        "should give. Either IREE is wrong on every target, or the model's conversion to MLIR is, "
        "or the expected outputs are."
    )
    if len(live := search.planner.live) == 1:
        message += f" Its only operation is {search.planner.operations[live[0]].op}."
    raise SearchEndedError(message)


def _for_a_disagreement(
    search: Search, ran: Sequence[tuple[Reference, Sequence[StoredTensor]]]
) -> Flow[Reference]:
    if not ran:
        raise SearchEndedError(
            "Neither cpu at O0 nor vmvx can run it, so nothing says what is right."
        )
    ours, differing = own_outputs(search), []
    for reference, outputs in ran:
        if not (yield from agree(search, ours, outputs)):
            differing.append(reference)
    if not differing:
        names = join_with_and([reference.name for reference, _ in ran])
        raise SearchEndedError(f"It agrees with {names}, so the fault is on the other side.")
    if len(differing) < len(_PLAIN_TARGETS):
        yield from search.note(
            f"It is held against {differing[0].name}, but nothing says which of the two is right."
        )
    return differing[0]


def _on_plain_target(
    search: Search, name: str
) -> Flow[tuple[Reference, Sequence[StoredTensor]] | None]:
    subject, (kind, arch, flags) = search.subject, _PLAIN_TARGETS[name]
    assert subject.call
    if not (yield FindSites(Needs(code=CodeTarget(kind=kind)), timeout=0)).sites:
        return None
    given = (*subject.target.flags, *subject.program.flags)
    kept = [flag for flag in given if name_of(flag).startswith(_SAY_WHAT_THE_PROGRAM_IS)]
    all_flags = CompileTarget.of(kind, arch, (*kept, *flags)).compiler_flags(None)
    setup = Setup(all_flags, kind, subject.program.limits)
    run = yield from search.tester.run(
        subject.program.model, subject.call.inputs, setup, name, function=subject.function
    )
    return None if run.failure else (Reference(name, setup), run.outputs)
