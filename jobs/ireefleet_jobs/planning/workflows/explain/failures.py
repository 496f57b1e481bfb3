"""Explain an error, a crash or a hang: shrink the program while it fails with the same cause."""

from collections.abc import Sequence
from dataclasses import replace

from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.dispatches import failing_dispatch
from ireefleet_jobs.planning.workflows.explain.minimising import (
    Finding,
    fewest_flags,
    fewest_operations,
)
from ireefleet_jobs.planning.workflows.explain.references import framework_of, trace
from ireefleet_jobs.planning.workflows.explain.search import Part, Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError
from ireefleet_jobs.planning.workflows.explain.tester import Run, Setup


def explain_failure(search: Search) -> Flow[None]:
    result, as_it_failed = search.subject.result, search.tester.as_it_failed
    step, is_hang = Step(result.step), result.outcome == Outcome.TIMEOUT
    setup = replace(as_it_failed, limits=search.quick_limits) if is_hang else as_it_failed
    if (framework := framework_of(search)) and (
        step is Step.VERIFY or search.planner.has_unknown_ranks
    ):
        yield from trace(search, framework)  # Without it, the search only has less to go by.

    def fails(part: Part, setup: Setup) -> Flow[Finding | None]:
        run = yield from search.run(part, setup, until=step)
        return (
            Finding(part, run, setup) if search.subject.failed_like(run.step, run.failure) else None
        )

    def try_operations(operations: Sequence[int], **how: bool) -> Flow[Finding | None]:
        piece = search.planner.piece(operations, **how)
        part = yield from search.cut([piece], is_static=search.subject.is_pinned)
        return None if isinstance(part, str) else (yield from fails(part, setup))

    def keep(found: Finding) -> Flow[None]:
        yield from search.keep(found.part, found.run, found.setup)
        if found.setup.limits != as_it_failed.limits:  # It may only be slow.
            yield from search.update(confirmed=False)

    shrunken = yield from fewest_operations(search, search.planner.candidates, try_operations, keep)
    if not shrunken:
        raise SearchEndedError(
            "It does not fail in that way once it is written out anew, so it cannot be shrunk. The "
            "failure may come and go, or need earlier calls, or lie outside its functions."
        )
    operations, found = shrunken
    yield from _blame(search, operations, found.run)

    lighter = search.planner.piece(operations, without_weights=True)
    if lighter != found.part.pieces[0]:
        without = yield from try_operations(operations, without_weights=True)
        yield from keep(found := without or found)
        yield from search.note(
            "Its large weights were turned into inputs."
            if without
            else "The fault needs its weights."
        )
    if step is not Step.IMPORT:
        found = yield from fewest_flags(found, fails)
        yield from keep(found)
    if found.setup.limits != as_it_failed.limits:
        if not (
            whole := (
                yield from fails(found.part, replace(found.setup, limits=as_it_failed.limits))
            )
        ):
            raise SearchEndedError("The small program is slow, but it does end within the limit.")
        yield from keep(found := whole)
    if step is Step.COMPILE and not is_hang:
        yield from search.update(dispatch=(yield from failing_dispatch(search, found)))


def _blame(search: Search, operations: Sequence[int], run: Run) -> Flow[None]:
    assert run.failure
    said = run.failure.message.partition("\n")[0].rpartition(": error: ")[2]
    if len(operations) == 1:
        yield from search.blame({operations[0]: said})
    elif search.suspect in operations:
        assert search.suspect is not None
        message = "It fails only together with the other operations of the small program."
        yield from search.blame({search.suspect: said}, message)
    else:
        message = f"These operations fail only together: {said}"
        yield from search.blame(dict.fromkeys(operations, ""), message)
