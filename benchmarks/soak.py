"""Jobs of every kind for a long while: do memory, descriptors, processes or scratch files grow?

PYTHONPATH=tests/helpers python benchmarks/soak.py [MINUTES] [PAUSE_SECONDS]
"""

import itertools
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from services import Server
from support import CASES, adds, eventually, job_of, temporary_folder

CASE = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}
WATCHED = {"server": "serve", "scheduler": "ireefleet.scheduler", "agent": "ray::Agent"}


def one_round(server, fleet, number):
    crash = {"inputs": ["4xf32=1", "2xi64=0 40000000000000"]}
    specs = [
        job_of(adds(1.0), *[CASE] * 100, CASE | {"expect": "2xf32=0"}),
        job_of(adds(f"{number}.5"), target={"device": "vmvx"}),
        job_of(CASES / "lookup.mlir", crash),
        job_of(adds(1.0), CASE | {"benchmark": {"time": "20ms"}}, target={"device": "vulkan"}),
    ]
    reports = [job.wait(300) for job in map(fleet.submit, specs)]
    spinning = fleet.submit(job_of(CASES / "spin.mlir", {"inputs": "i32=0"}))
    eventually(lambda: any(task.startswith("verify") for task in spinning.progress().running), 300)
    spinning.cancel()
    with server.http() as http:
        for path in (
            "/",
            "/devices",
            f"/jobs/{reports[0].job}",
            f"/results/{reports[0].results[-1].id}",
        ):
            http.get(path).raise_for_status()
    return Counter(result.outcome for report in reports for result in report.results)


def census(server):
    figures = {}
    for name, text in WATCHED.items():
        process = next(
            p for p in server.processes() if any(word.startswith(text) for word in p.cmdline())
        )
        # Swapped pages count, and those of libraries, which the kernel may drop, do not.
        memory = process.memory_full_info()
        private = process.memory_info().rss - process.memory_info().shared + memory.swap
        figures[name] = (
            f"{private >> 20} MiB, {process.num_fds()} fds, {process.num_threads()} threads"
        )
    scratch = [*(server.home / "node").glob("scratch/*"), *server.home.rglob("*.part")]
    loose = list(Path(temporary_folder(server.home)).iterdir())
    return figures | {
        "processes": len(server.processes()),
        "scratch": len(scratch),
        "temporary": len(loose),
    }


def main(minutes=60.0, pause=0.0):
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "home")) as server:
        fleet, outcomes, start, reported = server.fleet(), Counter(), time.monotonic(), -1
        for number in itertools.count():
            outcomes += one_round(server, fleet, number)
            time.sleep(max(pause, 1))
            if (sixth := int(6 * (time.monotonic() - start) / (60 * minutes))) > reported:
                reported = sixth
                print(f"{(time.monotonic() - start) / 60:.0f} min, {census(server)}", flush=True)
            if sixth >= 6:
                break
        print(f"{5 * (number + 1):,} jobs: {dict(outcomes)}; load {psutil.getloadavg()[2]:.1f}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
