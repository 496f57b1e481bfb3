"""Run real jobs while killing things, and check the store against an undisturbed run.

make chaos FAULTS=100
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil
from services import Postgres, Server, kill
from support import CASES, adds

from ireefleet import JobSpec
from ireefleet.scheduler.lifecycle import MOST_LOSSES

PROGRAMS = [
    *(
        {
            "name": f"add{n}",
            "source": adds(f"{n}.0"),
            "case": [
                {"name": "right", "inputs": "2xf32=1", "expect": f"2xf32={n + 1}"},
                {"name": "wrong", "inputs": "2xf32=1", "expect": "2xf32=-1"},
            ],
        }
        for n in range(3)
    ),
    {"source": CASES / "ledger.mlir"},
    {"source": CASES / "undefined_value.mlir"},
    {"source": CASES / "parallel_fill.mlir"},
    {"source": CASES / "lookup.mlir", "case": {"inputs": ["4xf32=1", "2xi64=0 40000000000000"]}},
    {"source": CASES / "spin.mlir", "case": {"inputs": "i32=0"}},
]
JOB = JobSpec(program=PROGRAMS, cache=False, limits={"run_timeout": 2})


class Faults:
    """Each method tries one kind of fault, and says whether it found a victim."""

    def __init__(self, server, postgres, chance):
        self.server, self.postgres, self.chance = server, postgres, chance

    def kill_one(self, *texts):
        victims = [each for text in texts for each in self.server.processes(text)]
        kill(*self.chance.sample(victims, min(1, len(victims))))
        return bool(victims)

    def child(self):
        return self.kill_one("iree-compile", "ireefleet_workers.")

    def agent(self):
        return self.kill_one("ray::Agent")

    def ray(self):
        return self.kill_one("raylet/raylet", "gcs_server")

    def scheduler(self):
        return self.kill_one("ireefleet.scheduler")

    def server_process(self):
        self.server.process.kill()
        self.server.process.wait()
        return self.server.start()

    def whole_machine(self):
        self.server.crash()
        return self.server.start()

    def database(self):
        self.postgres.crash()
        time.sleep(self.chance.uniform(0, 2))
        self.postgres.start()
        return True


WEIGHTS = {
    "child": 10,
    "agent": 3,
    "ray": 1,
    "scheduler": 1,
    "server_process": 2,
    "whole_machine": 1,
    "database": 2,
}


def verdicts(report):
    return [((r.program, r.case), (r.outcome, r.step, r.artifact)) for r in report.results]


def is_near_its_last_try(fleet, job):
    """Of any task. One that is lost five times ends as `lost` by design, so it is left in peace.

    There is one try to spare, since the latest fault may not show yet.
    """
    attempts = fleet.logs(job.id)
    losses = Counter((each.task, each.step) for each in attempts if each.outcome == "lost")
    done = {(each.task, each.step) for each in attempts if each.outcome == "done"}
    return any(count >= MOST_LOSSES - 2 for task, count in losses.items() if task not in done)


def disturb(fleet, faults, count):
    """Keep two jobs open, and strike only while they have a task running."""
    jobs, struck = [], Counter()
    while struck.total() < count:
        still_open = [job for job in jobs[-8:] if not job.report().state.is_finished]
        if len(still_open) < 2:
            jobs.append(fleet.submit(JOB))
            continue
        time.sleep(faults.chance.uniform(0.1, 1.0))
        if not any(not job.waiting and job.state == "running" for job in fleet.jobs(8)):
            continue
        if any(is_near_its_last_try(fleet, job) for job in still_open):
            continue
        # Every kind once, and from then on by weight.
        (kind,) = [k for k in WEIGHTS if k not in struck][:1] or faults.chance.choices(
            list(WEIGHTS), WEIGHTS.values()
        )
        with suppress(psutil.Error):
            struck[kind] += bool(getattr(faults, kind)())
    return jobs, struck


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Postgres()) as postgres,
        Server(Path(folder, "home"), "--db", postgres.new_database()) as server,
    ):
        fleet = server.fleet()
        expected = dict(verdicts(fleet.submit(JOB).wait(300)))
        jobs, struck = disturb(
            fleet, Faults(server, postgres, random.Random(options.seed)), options.faults
        )
        found = [verdicts(job.wait(600)) for job in jobs]
        extra_jobs = len(fleet.jobs(10_000)) - len(jobs) - 1
        attempts = Counter(each.outcome for job in jobs for each in fleet.logs(job.id))

    lost = sum(len(expected.keys() - dict(each).keys()) for each in found)
    doubled = extra_jobs + sum(len(each) - len(dict(each)) for each in found)
    changed = [(case, got) for each in found for case, got in each if got != expected.get(case)]
    print(f"{struck.total()} faults: {dict(struck)}")
    print(f"{len(jobs)} jobs, {sum(map(len, found))} results; attempts: {dict(attempts)}")
    print(f"{lost} lost, {doubled} doubled, {len(changed)} changed verdicts", *changed, sep="\n")
    return bool(lost or doubled or changed)


if __name__ == "__main__":
    sys.exit(main())
