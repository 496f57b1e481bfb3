"""One result of a job, from a part of its name."""

from ireefleet_jobs.base.errors import NotFoundError, RequestError
from ireefleet_jobs.base.outcomes import is_failure
from ireefleet_jobs.results.report import Report, Result

_MOST_LISTED = 10


def choose_result(report: Report, text: str) -> Result:
    """A whole name counts before a part of one, and a failure before a pass."""
    found = [result for result in report.results if text in result.label or text == result.id]
    whole = [r for r in found if text in (r.program, r.program.rpartition("/")[2], r.case, r.label)]
    found = whole or found
    found = [result for result in found if is_failure(result.outcome)] or found
    found = [result for result in found if not result.as_expected] or found
    if not found:
        raise NotFoundError(f"Job {report.job} has no result like {text!r}. See `ireefleet show`.")
    if len(found) > 1:
        listed = "".join(f"\n  {each.id}  {each.label}" for each in found[:_MOST_LISTED])
        raise RequestError(f"{len(found)} results fit. Give one's id, or more of its name:{listed}")
    return found[0]
