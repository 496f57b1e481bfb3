"""Whole `ireefleet run` commands on stand-in GPUs, over and over, and with one of four at fault.

It exits with 1 if anything is not as it should be. The stand-in says nothing of a GPU's speed.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from services import Server
from standin import MANY, Gpus
from support import Cli, adds, eventually, job_of

from ireefleet import Fleet, Report


def many(count: int, runs: int, folder: Path) -> bool:
    """Each run has a new home, so it meets each GPU for the first time."""
    tally = Counter[str]()
    for number in range(runs):
        gpus = Gpus(place := folder / f"{count}-{number}", count)
        ran = Cli(place / "home", place)("run", MANY, "--json", "-", env=gpus.environment)
        report = Report.model_validate_json(ran.stdout)
        with Fleet(home=place / "home") as fleet:
            attempts = [each for each in fleet.logs(report.job) if each.step == "verify"]
        tally["passed"] += sum(result.outcome == "passed" for result in report.results)
        tally["attempts"] += len(attempts)
        tally["runs that used every GPU"] += len(gpus.used()) == count
        tally["launches that did not run"] += gpus.fates().total() - gpus.fates()["ran"]
    print(f"{count} GPUs, {runs} runs of 24 cases: {dict(tally)}")
    return list(tally.values()) == [24 * runs, 24 * runs, runs, 0]


def with_one_at_fault(fault: str, folder: Path) -> bool:
    """It strikes after the GPUs have passed their checks. A CPU job runs beside the GPUs'."""
    gpus = Gpus(place := folder / fault, 4)
    with Server(place / "home", env=gpus.environment) as server, server.fleet() as fleet:

        def health() -> list[str]:
            return [device.health.value for device in fleet.devices() if device.kind == "cuda"]

        eventually(lambda: health() == ["healthy"] * 4, pause=0.2)
        gpus.fill(2) if fault == "full" else gpus.strike(2, fault)
        start, job = time.monotonic(), fleet.submit(MANY)
        eventually(lambda: job.report().results)
        on_the_cpu = fleet.submit(job_of(adds(1.0), *[{}] * 24)).wait(600)
        cpu_seconds, report = time.monotonic() - start, job.wait(600)
        print(
            f"One GPU {fault}: the job {report.state} after {time.monotonic() - start:.0f} s, "
            f"the CPU job {on_the_cpu.state} after {cpu_seconds:.0f} s; {health()}"
        )
        quarantined = [index for index, each in enumerate(health()) if each == "quarantined"]
    is_blamed_rightly = quarantined == ([] if fault == "full" else [2])
    return is_blamed_rightly and report.exit_status == on_the_cpu.exit_status == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as folder:
        held = [many(count, runs, Path(folder)) for count in (4, 16)]
        held += [with_one_at_fault(f, Path(folder)) for f in ("wrong", "lost", "full", "hung")]
    return int(not all(held))


if __name__ == "__main__":
    sys.exit(main())
