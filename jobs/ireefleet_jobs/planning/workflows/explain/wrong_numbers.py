"""Explain wrong numbers: hold each operation, and then neighbours, to the reference's own values.

The first value that differs would blame the wrong one, since rounding that has built up before it
crosses the tolerance at an innocent operation.
"""

import re
from collections.abc import Sequence

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain import references
from ireefleet_jobs.planning.workflows.explain.drift import error_points, explain_drift
from ireefleet_jobs.planning.workflows.explain.judge import PartJudge
from ireefleet_jobs.planning.workflows.explain.minimising import (
    Finding,
    fewest_flags,
    fewest_operations,
)
from ireefleet_jobs.planning.workflows.explain.references import Reference
from ireefleet_jobs.planning.workflows.explain.search import Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError
from ireefleet_jobs.protocol.graphs import Piece

_MOST_FUSIONS = 4
_DRAWS_NUMBERS = re.compile(
    r"Random|Bernoulli|Multinomial|stablehlo\.rng$"
    r"|aten\.(rand|bernoulli|multinomial|normal|uniform|(native_)?dropout)"
)


def explain_wrong_numbers(search: Search) -> Flow[None]:
    judge = PartJudge(search, (yield from _traced_reference(search)))
    if not ((yield from _each_alone(judge)) or (yield from _neighbours(judge))):
        yield from _as_a_whole(judge)


def _traced_reference(search: Search) -> Flow[Reference]:
    subject = search.subject
    assert subject.call and subject.verify
    reference = references.framework_of(search) or (
        yield from references.find_a_right_target(search)
    )
    yield from search.update(reference=reference.name)
    if problem := (yield from references.trace(search, reference)):
        raise SearchEndedError(f"{reference.name} cannot give each operation's value. {problem}")
    right = [search.values[v] for v in search.planner.graph.outputs if v in search.values]
    if len(right) < len(search.planner.graph.outputs):
        return reference
    if (yield from references.agree(search, references.own_outputs(search), right)):
        if subject.call_index:
            raise SearchEndedError(
                "It needs the state that earlier calls left, which is not traced."
            )
        raise SearchEndedError(
            f"IREE agrees with {reference.name}, so it is the expected outputs that differ. Check "
            "the case's `expect`."
        )
    return reference


def _each_alone(judge: PartJudge) -> Flow[bool]:
    """One module holds them all, each on inputs of its own. Whether any is wrong."""
    search, planner = judge.search, judge.search.planner
    pieces = {index: judge.static_piece([index]) for index in planner.live}
    verdicts = yield from judge.of_each(list(pieces.values()))
    worst = {index: verdicts[piece] for index, piece in pieces.items() if piece in verdicts}
    yield from search.update(errors=error_points(planner, worst))
    if untested := [index for index in pieces if index not in worst]:
        kinds = ", ".join(sorted({planner.operations[index].op for index in untested}))
        yield from search.note(
            f"{counted(len(untested), 'operation')} could not be run alone: {kinds}."
        )
    wrong = {index: each.problem for index, each in worst.items() if each.problem}
    # One that brought a wrong one along, such as a shape, may itself be right.
    wrong = {i: said for i, said in wrong.items() if wrong.keys() & pieces[i].operations == {i}}
    if drawing := [i for i in wrong if _DRAWS_NUMBERS.match(planner.operations[i].op)]:
        said = (
            f"{planner.operations[drawing[0]].op} draws random numbers, so no two runs need agree."
        )
        if len(drawing) == len(wrong):
            raise SearchEndedError(f"{said} Pass those numbers as an input.")
        yield from search.note(said)
        wrong = {index: problem for index, problem in wrong.items() if index not in drawing}
    if not wrong:
        return False
    verb = "It is" if len(wrong) == 1 else "Each is"
    yield from search.blame(
        wrong, f"{verb} wrong by itself, on the right inputs as {judge.reference.name} gives them."
    )
    one_of_each_kind = {planner.operations[index].op: index for index in reversed(wrong)}
    part = yield from search.cut(
        [pieces[i] for i in sorted(one_of_each_kind.values())], is_static=True
    )
    if isinstance(part, str) or not (found := (yield from judge.confirm(part))):
        raise SearchEndedError("In a module of its own, though, it is right.")
    yield from _finish(judge, found)
    return True


def _neighbours(judge: PartJudge) -> Flow[bool]:
    """Each operation with those that feed it, which lets the compiler fuse them."""
    search, planner = judge.search, judge.search.planner
    groups = [[*planner.feeding(index), index] for index in planner.live]
    by_piece = {judge.static_piece(group): group for group in groups if len(group) > 1}
    verdicts = yield from judge.of_each(list(by_piece), allows_rounding=True)
    wrong = [by_piece[piece] for piece, deviation in verdicts.items() if deviation.problem]
    for group in wrong[:_MOST_FUSIONS]:
        if (yield from _shrink(judge, group, is_static=True)):
            if len(wrong) > 1:
                yield from search.note(f"In all, {len(wrong)} groups of neighbours are wrong.")
            return True
    return False


def _as_a_whole(judge: PartJudge) -> Flow[None]:
    """What is left is rounding, or a fault that needs many operations or dynamic sizes."""
    search = judge.search
    if (yield from explain_drift(judge)):
        return
    if not (yield from _shrink(judge, search.planner.live, is_static=search.subject.is_pinned)):
        raise SearchEndedError(
            "Each operation is right, and the error is more than rounding explains, but it does "
            "not come back when the program is written out anew. It may come and go."
        )


def _shrink(judge: PartJudge, operations: Sequence[int], *, is_static: bool) -> Flow[bool]:
    search = judge.search

    def is_wrong(chosen: Sequence[int]) -> Flow[Finding | None]:
        piece: Piece = judge.static_piece(chosen) if is_static else search.planner.piece(chosen)
        part = yield from search.cut([piece], is_static=is_static)
        if isinstance(part, str):
            return None
        return (yield from judge.confirm(part, allows_rounding=len(chosen) > 1))

    def keep(found: Finding) -> Flow[None]:
        yield from search.keep(found.part, found.run, found.setup)

    if not (shrunken := (yield from fewest_operations(search, operations, is_wrong, keep))):
        return False
    culprits, found = shrunken
    assert found.run.failure
    message = "Each of these is right alone, and they are wrong together, as when fused."
    if len(culprits) == 1:
        message = "It is wrong in a module of its own, with its sizes as the program declares them."
    said = found.run.failure.message.partition("\n")[0].partition(": ")[2]
    yield from search.blame(dict.fromkeys(culprits, "") | {culprits[-1]: said}, message)
    yield from _finish(judge, found)
    return True


def _finish(judge: PartJudge, found: Finding) -> Flow[None]:
    yield from judge.search.keep(found.part, found.run, found.setup)
    found = yield from fewest_flags(found, judge.confirm)
    yield from judge.search.keep(found.part, found.run, found.setup)
