"""Whether comparisons can be trusted, and whether times agree with `iree-benchmark-module`.

PYTHONPATH=tests/helpers python benchmarks/verdicts.py [THREADS]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from support import job_of, matmul, only

from ireefleet import Fleet, JobSpec
from ireefleet_workers.base.software import installed_toolchain

ROWS = 1280
# Bursts of work and rest, since a steady load would slow both sides alike.
LOAD = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.01, 0.4)
    while time.monotonic() < end:
        bytes(1 << 20)
    time.sleep(random.uniform(0, 0.15))
"""


@contextmanager
def outside_load():
    processes = [subprocess.Popen([sys.executable, "-c", LOAD]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def compare(fleet, title, rows, settings):
    programs = [
        {"name": "before", "source": matmul(ROWS), "benchmark": settings},
        {"name": "after", "source": matmul(rows), "benchmark": settings, "against": "before"},
    ]
    results = [fleet.submit(JobSpec(program=programs)).wait().results[1] for _ in range(20)]
    verdicts = Counter(str(result.comparison.verdict) for result in results)
    ratios = sorted(result.comparison.ratio for result in results)
    noisy = sum(result.timing.is_noisy for result in results)
    print(
        f"{title}: {dict(verdicts)}; ratios {ratios[0]:.2f} to {ratios[-1]:.2f}; {noisy} noisy",
        flush=True,
    )


def agreement(fleet, folder, settings):
    ratios = []
    for _ in range(9):
        result = only(fleet.submit(job_of(matmul(ROWS), program={"benchmark": settings})).wait())
        fleet.download(result.artifact, module := Path(folder, "module.vmfb"))
        command = [
            installed_toolchain().tool("iree-benchmark-module"),
            *(f"--module={module}", "--function=main", "--benchmark_format=json"),
            *(f"--input={ROWS}x256xf32=0.5", "--input=256x256xf32=0.5"),
            f"--task_topology_max_group_count={result.timing.threads}",
            *("--benchmark_min_time=0.1s", "--benchmark_repetitions=9"),
        ]
        printed = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        theirs = next(b for b in printed["benchmarks"] if b.get("aggregate_name") == "median")
        assert theirs["time_unit"] == "ms"
        ratios.append(result.timing.median_ms / theirs["real_time"])
    print(
        f"{result.timing.median_ms:.1f} ms on {result.timing.threads} threads is "
        f"{statistics.median(ratios):.2f}× the stock tool's "
        f"({min(ratios):.2f} to {max(ratios):.2f})",
        flush=True,
    )


def main(settings):
    with tempfile.TemporaryDirectory() as folder, Fleet(home=folder) as fleet:
        agreement(fleet, folder, settings)
        compare(fleet, "15% more work", ROWS * 115 // 100, settings)
        compare(fleet, "Itself", ROWS, settings)
        with outside_load():
            compare(fleet, "Itself, under load", ROWS, settings)


if __name__ == "__main__":
    main({"threads": int(sys.argv[1])} if sys.argv[1:] else {})
