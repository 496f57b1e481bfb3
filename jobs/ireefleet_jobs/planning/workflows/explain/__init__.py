"""The workflow that finds the operations at fault in failed results."""

from collections import deque
from collections.abc import Sequence

from ireefleet_jobs.base.units import show_duration
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.planning.flow import Flow, Gather
from ireefleet_jobs.planning.workflows.explain.failures import explain_failure
from ireefleet_jobs.planning.workflows.explain.search import Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.planning.workflows.explain.wrong_numbers import explain_wrong_numbers
from ireefleet_jobs.planning.workflows.workflow import Workflow
from ireefleet_jobs.results.explanation import Explanation, Explanations
from ireefleet_jobs.results.explanation_text import text_of
from ireefleet_jobs.results.report import Conclusion

_AT_ONCE = 6
"""Results. With more, a budget that ends early would leave each of them half explained."""


class ExplainWorkflow(Workflow):
    subjects: tuple[Subject, ...]

    def files(self) -> set[Digest]:
        searched = (each for each in self.subjects if not each.obstacle)
        return {digest for subject in searched for digest in subject.files()}

    def run(self) -> Flow[None]:
        found = [subject.first_explanation() for subject in self.subjects]
        waiting = deque(enumerate(self.subjects))

        def explain_the_next() -> Flow[None]:
            while waiting:
                index, subject = waiting.popleft()

                def publish(explanation: Explanation, index: int = index) -> Flow[None]:
                    found[index] = explanation
                    yield _conclusion(found)

                assert self.budget
                yield from _explain(Search(subject, found[index], publish, self.budget))

        yield _conclusion(found)
        yield Gather([explain_the_next() for _ in range(_AT_ONCE)])
        yield _conclusion(found, is_final=True)

    def when_out_of_time(self, last: Conclusion) -> Conclusion:
        assert self.budget
        note = (
            f"The budget of {show_duration(self.budget)} ended before the search did. Run it "
            "again with a larger --budget; what was done is cached."
        )
        so_far = Explanations.model_validate(last.details).explanations
        noted = [
            each if each.is_final else each.replace(notes=[*each.notes, note]) for each in so_far
        ]
        return _conclusion(noted, is_final=True)


def _explain(search: Search) -> Flow[None]:
    try:
        if search.subject.obstacle:
            raise SearchEndedError(search.subject.obstacle)
        yield from search.start()
        if search.subject.has_wrong_numbers:
            yield from explain_wrong_numbers(search)
        else:
            yield from explain_failure(search)
    except SearchEndedError as end:
        if search.explanation.culprits:
            yield from search.note(str(end))
        else:
            yield from search.update(message=str(end))
    yield from search.update(is_final=True)


def _conclusion(explanations: Sequence[Explanation], *, is_final: bool = False) -> Conclusion:
    """Each side of a disagreement is searched, and the one that says most stands for the cause."""
    sides: dict[tuple[object, ...], list[Explanation]] = {}
    for each in explanations:
        sides.setdefault((each.program, each.case, each.kind, each.cause), []).append(each)
    best = (max(each, key=lambda e: (e.is_answered, -len(e.notes))) for each in sides.values())
    found = Explanations.of(list(best))
    return Conclusion(
        text=text_of(found),
        details=found.model_dump(mode="json"),
        exit_status=found.exit_status if is_final else None,
    )
