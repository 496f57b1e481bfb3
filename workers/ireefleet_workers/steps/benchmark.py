"""Time cases that have verified, and their source framework beside them."""

import secrets
from collections.abc import Sequence
from statistics import median

from ireefleet_jobs.protocol.steps.benchmark import Benchmarked, BenchmarkRequest, Timed
from ireefleet_jobs.results.report import Timing
from ireefleet_jobs.timing.statistics import estimate_median, spread
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.resources import usable_cores
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.steps.interleaving import CandidateSamples, InterleavedBenchmark
from ireefleet_workers.steps.profiling import profile
from ireefleet_workers.steps.reference import ask_framework

_NOISY_SHARE_OF_CORES = 0.25
_NOISY_SPREAD = 0.2


def run(request: BenchmarkRequest, attempt: Attempt) -> Benchmarked:
    (interleaved := InterleavedBenchmark(request.entries, request.settings, attempt)).run()
    if all(candidate.failure for candidate in interleaved.candidates):
        return Benchmarked(failure=interleaved.candidates[0].failure)
    benchmark_id = secrets.token_hex(6)
    entries = [
        _timed(candidate, request, attempt, benchmark_id, interleaved.foreign_cores)
        for candidate in interleaved.candidates
    ]
    if request.reference:
        entries = _beside_the_framework(entries, request, attempt)
    return Benchmarked(entries=tuple(entries))


def _timed(
    candidate: CandidateSamples,
    request: BenchmarkRequest,
    attempt: Attempt,
    benchmark_id: str,
    foreign: float,
) -> Timed:
    if candidate.failure:
        return Timed(failure=candidate.failure)
    device, setup = attempt.device, candidate.setup
    assert device and setup
    estimate, warnings = estimate_median(candidate.samples), []
    if foreign > _NOISY_SHARE_OF_CORES * usable_cores() and not device.is_attached:
        warnings.append("The machine was noisy: other programs were using its cores.")
    elif spread(candidate.samples) > _NOISY_SPREAD:
        warnings.append(f"The machine was noisy: the samples spread by over {_NOISY_SPREAD:.0%}.")
    timing = Timing(
        median_ms=1e3 * estimate.median,
        ci_low_ms=1e3 * estimate.low,
        ci_high_ms=1e3 * estimate.high,
        samples=len(candidate.samples),
        samples_ms=_in_ms(candidate.samples),
        mode=candidate.entry.mode,
        threads=setup.threads if device.physical == "cpu" or device.is_attached else None,
        overhead_ms=setup.overhead and 1e3 * setup.overhead,
        tool=setup.tool,
        hardware=f"{device.name} ({device.kind}, {device.arch})",
        is_noisy=bool(warnings),
        heat=benchmark_id,
    )
    files, problems = profile(candidate, request.settings, timing.threads, attempt)
    return Timed(timing=timing, warnings=(*warnings, *problems), files=files)


def _beside_the_framework(
    entries: Sequence[Timed], request: BenchmarkRequest, attempt: Attempt
) -> list[Timed]:
    assert request.reference
    settings, limits = request.settings, attempt.order.limits
    seconds = (
        2 * settings.time + (settings.samples + 3) * limits.run_timeout + limits.compile_timeout
    )
    try:
        reply, _ = ask_framework(
            {"op": "time", "seconds": settings.time, "fewest": settings.samples},
            request.reference,
            request.entries[0].execution.calls,
            attempt,
            attempt.child_limits("The framework", seconds),
            next(each.timing.threads for each in entries if each.timing) or settings.threads,
        )
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
        warning = f"The framework was not timed. {error}"
        return [each.replace(warnings=(*each.warnings, warning)) for each in entries]
    theirs = 1e3 * median(reply["samples"])
    beside = {
        "reference_ms": theirs,
        "reference": reply["engine"],
        "reference_samples_ms": _in_ms(reply["samples"]),
    }
    return [
        each.replace(
            timing=each.timing
            and each.timing.replace(speedup=theirs / each.timing.median_ms, **beside)
        )
        for each in entries
    ]


def _in_ms(samples: Sequence[float]) -> list[float]:
    return [float(f"{1e3 * sample:.6g}") for sample in samples]
