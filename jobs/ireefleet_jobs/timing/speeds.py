"""Which of two timed results is the faster, if the samples can tell."""

from ireefleet_jobs.results.report import Comparison, Report, Result, Speed
from ireefleet_jobs.timing.statistics import Estimate, paired_ratio, unpaired_ratio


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
    elif ours.tool != theirs.tool:
        note = f"The method differs: only one was timed by {ours.tool or theirs.tool}."
    is_twin = result.artifact and result.artifact == baseline.artifact
    return Comparison(
        against=baseline.column if baseline.program == result.program else baseline.label,
        verdict=speed_of(ratio, threshold),
        ratio=ratio.median,
        ci_low=ratio.low,
        ci_high=ratio.high,
        interleaved=interleaved,
        is_unlike=bool(note),
        note=note or ("The modules are identical." if is_twin else ""),
    )


def compare_recorded(after: Report, before: Report, threshold: float) -> Report:
    """The later report, with what was timed in both compared. Unlike hardware decides nothing."""
    # Where each job has but one program or target, their names need not agree.
    keys = [
        k
        for k in ("program", "column")
        if any(len({getattr(r, k) for r in job.results}) > 1 for job in (before, after))
    ]

    def identity(result: Result) -> tuple[str | None, ...]:
        return (result.case, *(getattr(result, key) for key in keys))

    earlier: dict[tuple[str | None, ...], list[Result]] = {}
    for result in (result for result in before.results if result.timing):
        earlier.setdefault(identity(result), []).append(result)

    def compared(result: Result) -> Result:
        if not result.timing or not (found := earlier.get(identity(result))):
            return result.replace(comparison=None)
        baseline = min(found, key=lambda each: each.device_id != result.device_id)
        comparison = compare_times(result, baseline, threshold)
        verdict = Speed.INCONCLUSIVE if comparison.is_unlike else comparison.verdict
        return result.replace(
            comparison=comparison.replace(against=f"job {before.job}", verdict=verdict)
        )

    return after.replace(
        results=[compared(result.replace(is_winner=False)) for result in after.results]
    )


def comparison_of(result: Result) -> str:
    """Such as `slower: 1.15× cpu (1.13 to 1.17)`."""
    if not (found := result.comparison):
        return "fastest" * result.is_winner
    unlike = ", on unlike hardware or by another method" * found.is_unlike
    verdict, against = str(found.verdict), found.against
    if result.is_winner:
        verdict, against = "fastest" + ", but not clearly" * (verdict != "faster"), "the next"
    elif against.startswith(f"{result.target} ["):
        against = "the fastest"
    interval = f"{found.ci_low:.2f} to {found.ci_high:.2f}"
    return f"{verdict}: {found.ratio:.2f}× {against} ({interval}){unlike}"
