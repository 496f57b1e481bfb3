"""Which of two timed results is the faster, if the samples can tell."""

from ireefleet_jobs.report import Comparison, Report, Result, Speed
from ireefleet_jobs.statistics import Estimate, paired_ratio, unpaired_ratio


def speed_of(ratio: Estimate, threshold: float) -> Speed:
    """A difference must matter, and all of its interval must keep half that size from none."""
    if ratio.median >= 1 + threshold and ratio.low > 1 + threshold / 2:
        return Speed.SLOWER
    if 1 / ratio.median >= 1 + threshold and 1 / ratio.high > 1 + threshold / 2:
        return Speed.FASTER
    is_close = max(ratio.high, 1 / ratio.low) < 1 + threshold
    return Speed.SAME if is_close else Speed.INCONCLUSIVE


def compare_times(result: Result, baseline: Result, threshold: float) -> Comparison:
    ours, theirs = result.timing, baseline.timing
    assert ours
    assert theirs
    interleaved, note = ours.heat == theirs.heat, ""
    ratio = (paired_ratio if interleaved else unpaired_ratio)(ours.samples_ms, theirs.samples_ms)
    if ours.hardware != theirs.hardware:
        note = f"The hardware differs: {ours.hardware} against {theirs.hardware}."
    elif (ours.threads, ours.mode) != (theirs.threads, theirs.mode):
        note = (
            f"The method differs: {ours.mode} with {ours.threads} threads against {theirs.mode} "
            f"with {theirs.threads}."
        )
    elif interleaved and ours.samples_ms == theirs.samples_ms:
        note = "The modules are identical, and were timed once."
    return Comparison(
        against=baseline.column if baseline.program == result.program else baseline.label,
        verdict=speed_of(ratio, threshold),
        ratio=ratio.median,
        ci_low=ratio.low,
        ci_high=ratio.high,
        interleaved=interleaved,
        note=note,
    )


def compare_recorded(after: Report, before: Report, threshold: float) -> Report:
    """The later report, with what was timed in both compared. Unlike hardware decides nothing."""
    timed = [[result for result in each.results if result.timing] for each in (before, after)]
    # Where each job has but one program or target, their names need not agree.
    keys = [
        k for k in ("program", "column") if any(len({getattr(r, k) for r in t}) > 1 for t in timed)
    ]

    def identity(result: Result) -> tuple[str | None, ...]:
        return (result.case, *(getattr(result, key) for key in keys))

    earlier: dict[tuple[str | None, ...], list[Result]] = {}
    for result in timed[0]:
        earlier.setdefault(identity(result), []).append(result)

    def compared(result: Result) -> Result:
        if not result.timing or not (found := earlier.get(identity(result))):
            return result.replace(comparison=None)
        baseline = min(found, key=lambda each: each.device_id != result.device_id)
        comparison = compare_times(result, baseline, threshold)
        is_unlike = comparison.note and not comparison.interleaved
        verdict = Speed.INCONCLUSIVE if is_unlike else comparison.verdict
        return result.replace(
            comparison=comparison.replace(against=f"job {before.job}", verdict=verdict)
        )

    return after.replace(results=[compared(result) for result in after.results])
