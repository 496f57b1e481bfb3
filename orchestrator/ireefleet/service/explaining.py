"""From what a user asks to have explained to a workflow, and from its answer to folders."""

from collections.abc import Iterator, Sequence

from ireefleet.reports.files import zipped
from ireefleet.store import Store
from ireefleet_jobs.base.errors import NotFoundError, RequestError
from ireefleet_jobs.base.outcomes import FINE, Outcome, is_failure
from ireefleet_jobs.base.text import as_name
from ireefleet_jobs.planning.workflows.explain import ExplainWorkflow
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import Report, Result
from ireefleet_jobs.results.triage import group_failures

_GONE = "`gc` has removed files that it needs. Run its job again, and explain that."


def explain_workflow(
    store: Store, wanted: ExplainSettings, user: str, most_priority: int | None
) -> ExplainWorkflow:
    job_id, results = _results_meant(store, wanted, user)
    job = store.jobs.definition(job_id)[0]
    job = job.replace(
        priority=min(job.priority, job.priority if most_priority is None else most_priority)
    )
    subjects = [
        _subject(store, result, others, job) for result, others in _one_for_each_cause(results)
    ]
    name = as_name(f"explain {job.name}")[:200]
    return ExplainWorkflow(
        name=name, priority=job.priority, budget=wanted.budget, subjects=tuple(subjects)
    )


def explanations_in(store: Store, job_id: str) -> Explanations:
    """The best so far, if the job has not finished."""
    report = store.views.report(job_id)
    if report.conclusion and "explanations" in report.conclusion.details:
        return Explanations.model_validate(report.conclusion.details).replace(job=job_id)
    stored = store.jobs.definition(job_id)[0].workflow
    if not stored or stored.kind != "explain":
        raise NotFoundError(f"Job {job_id} explains nothing. Try: ireefleet explain {job_id}")
    subjects = ExplainWorkflow.model_validate(stored.definition).subjects
    return Explanations(job=job_id, explanations=[each.first_explanation() for each in subjects])


def explanation_folder(store: Store, job_id: str, result_id: str) -> Iterator[bytes]:
    """A zip."""
    from ireefleet.reports.explanation_folder import ExplanationFolder  # It loads numpy.

    found = (e for e in explanations_in(store, job_id).explanations if e.result == result_id)
    if not (explanation := next(found, None)) or not explanation.tasks:
        raise NotFoundError(f"Job {job_id} has no program to show for result {result_id!r}.")
    stored = store.jobs.definition(job_id)[0].workflow
    assert stored
    subjects = ExplainWorkflow.model_validate(stored.definition).subjects
    folder = ExplanationFolder(
        explanation,
        next(each for each in subjects if each.result.id == result_id),
        store.records.work(explanation.tasks),
        store.records.attempts_of_tasks(explanation.tasks),
    )
    if store.artifacts.missing(folder.digests()):
        raise NotFoundError(_GONE)
    return zipped(folder.members(store.artifacts.chunks, store.artifacts.open))


def _results_meant(store: Store, wanted: ExplainSettings, user: str) -> tuple[str, list[Result]]:
    try:
        job_id, result = store.records.result(wanted.reference)
    except NotFoundError:
        report = store.views.report(store.views.find(wanted.reference, user))
        return report.job, _failures_in(report, wanted.text)
    if not is_failure(result.outcome):
        raise RequestError(_why_not(result))
    return job_id, [result]


def _failures_in(report: Report, text: str) -> list[Result]:
    results = [each for each in report.results if text in each.label or text == each.id]
    whole = [r for r in results if text in (r.program, r.program.rpartition("/")[2], r.case)]
    results = whole or results
    if failures := [each for each in results if is_failure(each.outcome)]:
        return failures
    if not report.state.is_finished:
        raise RequestError(f"Nothing has failed so far. First: ireefleet wait {report.job}")
    if text and not results:
        raise NotFoundError(f"Job {report.job} has no result like {text!r}. See `ireefleet show`.")
    if trouble := next((each for each in results if each.outcome not in FINE), None):
        raise RequestError(_why_not(trouble))
    if len(results) == 1:
        raise RequestError(_why_not(results[0]))
    raise RequestError(f"No result of job {report.job} failed, so there is nothing to explain.")


def _why_not(result: Result) -> str:
    if result.outcome in FINE:
        return f"{result.label} did not fail ({result.outcome}), so there is nothing to explain."
    return (
        f"{result.label} is {result.outcome}, which says nothing about its program, so there is "
        f"nothing to explain. See `ireefleet logs {result.id}`, or retry the job."
    )


def _one_for_each_cause(results: Sequence[Result]) -> Iterator[tuple[Result, int]]:
    """The unexpected first, each with the number of others that have its cause."""
    for members in sorted(_by_cause(results), key=lambda each: all(r.as_expected for r in each)):
        first = min(members, key=lambda result: result.as_expected)
        sides = [first]
        if first.outcome == Outcome.DISAGREED:  # Only trying tells which side is at fault.
            same = (r for r in members if (r.program, r.case) == (first.program, first.case))
            sides = list({result.column: result for result in same}.values())
        yield from ((side, len(members) - len(sides)) for side in sides)


def _by_cause(results: Sequence[Result]) -> Iterator[list[Result]]:
    """That two programs both give wrong numbers does not say that they share a fault."""
    by_id = {result.id: result for result in results}
    for group in group_failures(results):
        is_vague = group.outcome in (Outcome.MISMATCH, Outcome.DISAGREED)
        alike: dict[str, list[Result]] = {}
        for result in (by_id[id] for id in group.results):
            alike.setdefault(result.program if is_vague else "", []).append(result)
        yield from alike.values()


def _subject(store: Store, result: Result, others: int, job: Job) -> Subject:
    ids = store.records.tasks_behind(result.id)
    try:
        subject = Subject.of(
            result, others, job, dict(zip(ids, store.records.work(ids), strict=True))
        )
    except NotFoundError:
        return Subject.of(result, others, job, {}).replace(obstacle=_GONE)
    is_gone = not subject.obstacle and store.artifacts.missing(subject.files())
    return subject.replace(obstacle=_GONE) if is_gone else subject
