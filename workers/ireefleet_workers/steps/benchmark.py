"""Time a case that has verified, and its source framework beside it."""

from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.report import Timing
from ireefleet_jobs.statistics import estimate_median
from ireefleet_jobs.tasks import BenchmarkRequest, Timed
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.reference import ask_framework
from ireefleet_workers.steps.running import ask_runner


def benchmark(request: BenchmarkRequest, attempt: Attempt) -> Timed:
    settings, execution = request.settings, request.execution
    sampling = {"op": "time", "seconds": settings.time, "fewest": settings.samples}
    # `run_timeout` bounds one pass over the calls: here each sample, and two to warm up.
    seconds = 2 * settings.time + (settings.samples + 2) * attempt.order.limits.run_timeout
    reply, _ = ask_runner(sampling, execution, attempt, attempt.allowance("The program", seconds))
    estimate = estimate_median(reply["samples"])
    timing = Timing(
        median_ms=1e3 * estimate.median,
        ci_low_ms=1e3 * estimate.low,
        ci_high_ms=1e3 * estimate.high,
        samples=len(reply["samples"]),
    )
    timed = Timed(timing=timing, samples=tuple(reply["samples"]))
    if request.reference is None:
        return timed

    allowance = attempt.allowance("The framework", seconds + attempt.order.limits.compile_timeout)
    try:
        reply, _ = ask_framework(sampling, request.reference, execution.calls, attempt, allowance)
    except TaskFailedError as error:
        if error.failure.outcome is Outcome.CANCELLED or error.failure.from_outside:
            raise
        return timed.replace(warnings=(f"The framework was not timed. {error}",))
    reference = estimate_median(reply["samples"]).median
    timing = timing.replace(
        reference_ms=1e3 * reference, speedup=reference / estimate.median, reference=reply["engine"]
    )
    return timed.replace(timing=timing, reference_samples=tuple(reply["samples"]))
