"""Follow a bisection that the scheduler runs, and give its answer."""

from collections.abc import Callable

from ireefleet.client.handle import JobHandle
from ireefleet_jobs.base.errors import RequestError, UnavailableError
from ireefleet_jobs.results.bisection import Bisection, Trial
from ireefleet_jobs.results.report import Conclusion, JobState

_ERRORS_BY_STATUS = {2: RequestError, 3: UnavailableError}


def follow_bisection(job: JobHandle, on_trial: Callable[[Trial], None] | None) -> Bisection:
    """Ctrl-C cancels it."""
    told = 0

    def tell_of_new_trials(conclusion: Conclusion | None) -> None:
        nonlocal told
        if on_trial and conclusion and conclusion.details:
            for trial in Bisection.model_validate(conclusion.details).trials[told:]:
                told += 1
                on_trial(trial)

    try:
        report = job.wait(on_progress=lambda progress: tell_of_new_trials(progress.conclusion))
    except KeyboardInterrupt:
        job.cancel()
        raise
    tell_of_new_trials(conclusion := report.conclusion)
    if report.state is JobState.CANCELLED:
        raise UnavailableError(f"The bisection was cancelled. To go on: ireefleet retry {job.id}")
    if not conclusion:
        raise UnavailableError(
            f"Job {job.id} did not run as a bisection. If the server is older than this client, "
            f"upgrade it. Otherwise see `ireefleet logs {job.id}`."
        )
    if conclusion.exit_status is None:
        raise UnavailableError(f"The bisection broke off. See `ireefleet logs {job.id}`.")
    if error := _ERRORS_BY_STATUS.get(conclusion.exit_status):
        raise error(conclusion.text)
    return Bisection.model_validate(conclusion.details)
