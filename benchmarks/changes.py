"""Whether changes of cost and shifts of time are found, and only where they are.

PYTHONPATH=tests/helpers python benchmarks/changes.py costs
PYTHONPATH=tests/helpers python benchmarks/changes.py shifts [JOBS]
"""

import math
import random
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext

from support import job_of, matmul, needing, only
from verdicts import ROWS, outside_load

from ireefleet import Fleet
from ireefleet_jobs.timing.shifts import find_shifts

LAYERS, SERIES, RUNS = 6, 1000, 30


def layered(count):
    """Each layer has another shape, and so a kernel of its own to compile."""
    types = [f"tensor<8x{16 + n}xf32>" for n in range(count + 1)]
    weights = [f"tensor<{16 + n}x{17 + n}xf32>" for n in range(count)]
    arguments = "".join(f", %w{n}: {each}" for n, each in enumerate(weights))
    body = "".join(
        f"%x{n + 1} = stablehlo.dot %x{n}, %w{n} : ({types[n]}, {weights[n]}) -> {types[n + 1]}\n"
        for n in range(count)
    )
    head = f"func.func @main(%x0: {types[0]}{arguments}) -> {types[-1]}"
    return f"{head} {{\n{body}return %x{count} : {types[-1]}\n}}"


def costs(fleet):
    def run(layers=LAYERS, rows=4096):
        programs = [("layered", layered(layers)), ("needing", needing(rows))]
        jobs = [job_of(source, program={"name": name}, cache=False) for name, source in programs]
        return fleet.submit(*jobs).wait()

    def figures(report):
        return report.results[0].compile.seconds, report.results[1].run.peak_memory

    def gate(count, **job):
        said, ratios = Counter(), []
        for number in range(count):
            with outside_load() if number % 2 else nullcontext():
                report = run(**job)
            judged = fleet.gate(report, baseline)
            said.update({change.kind.value for change in judged.changes})
            said["failed"] += judged.exit_status
            ratios.append([a / b for a, b in zip(figures(report), figures(baseline), strict=True)])
        spans = (f"{min(each):.2f} to {max(each):.2f}" for each in zip(*ratios, strict=True))
        print(f"{job or 'The same'}, {count} times: {dict(said)}", flush=True)
        print("  compile time {}×, memory {}×".format(*spans), flush=True)
        return said

    baseline = run()
    same, larger = gate(40), gate(20, layers=23, rows=8192)
    return not +same and larger["compiles-slower"] == larger["more-memory"] == 20


def split_by_least_squares(times):
    def spread(part):
        mean = statistics.fmean(part)
        return sum((each - mean) ** 2 for each in part)

    logs = [math.log(each) for each in times]
    return min(range(1, len(logs)), key=lambda at: spread(logs[:at]) + spread(logs[at:]))


def shifts(fleet, jobs=120):
    """Each series is a stretch of this machine's real runs, so it has their drift and outliers."""
    job = job_of(matmul(ROWS), program={"benchmark": {"threads": 1, "time": "300ms"}})
    timings = [only(fleet.submit(job).wait()).timing for _ in range(int(jobs))]
    logs = [math.log(each.median_ms) for each in timings]
    noisy = sum(each.is_noisy for each in timings)
    print(f"{jobs} runs: a deviation of {statistics.stdev(logs):.1%}, and {noisy} called noisy")
    chance, shares, at_best = random.Random(0), {}, Counter()
    for step in (1, 1.2, 2):
        right = 0
        for _ in range(SERIES):
            start, at = chance.randrange(len(timings) - RUNS), chance.randrange(5, RUNS - 4)
            stretch = timings[start : start + RUNS][:: chance.choice((1, -1))]
            times = [each.median_ms * (step if n >= at else 1) for n, each in enumerate(stretch)]
            found = [each.start for each in find_shifts(times, [t.is_noisy for t in stretch])]
            right += bool(found) if step == 1 else at in found
            at_best[step] += split_by_least_squares(times) == at
        shares[step] = right / SERIES
    print(f"Steady series with a shift: {shares[1]:.1%}")
    print(f"Put on the exact job: {shares[1.2]:.1%} of steps of 20%, {shares[2]:.1%} of 2×")
    print(f"A search that is told of the one step of 20% finds {at_best[1.2] / SERIES:.1%}")
    return shares[1] < 0.02 and shares[1.2] >= 0.95 and shares[2] >= 0.99


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Fleet(home=scratch) as own:
        sys.exit(not {"costs": costs, "shifts": shifts}[sys.argv[1]](own, *sys.argv[2:]))
