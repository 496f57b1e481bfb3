"""A server with a long queue: its cost for each task, its memory, and its restart after SIGKILL.

PYTHONPATH=tests/helpers python benchmarks/backlog.py [--only cost|memory]

A case counts as waiting whether its task exists or it is still beyond its job's window.
"""

import argparse
import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import sqlalchemy as sa
from services import Postgres, Server, kill, suspend
from support import CASES, adds, eventually, job_of

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet.store.schema import attempts, jobs, tasks

PER_JOB, MEASURED = 5_000, 8_000
SHORT, LONG, LONGEST = 10_000, 100_000, 1_000_000


def distinct_cases(first, count):
    numbers = range(first, first + count)
    return [{"inputs": f"2xf32=1 {n}", "expect": f"2xf32=2 {n + 1}"} for n in numbers]


def block_the_slots(server, fleet):
    """With endless tasks, which are then stopped so that they leave the cores to the server."""
    slots = fleet.nodes()[0].slots
    cases = [{"inputs": "i32=0"}] * slots
    job = fleet.submit(job_of(CASES / "spin.mlir", *cases, limits={"run_timeout": "1h"}))
    eventually(lambda: sum(each.step == "verify" for each in fleet.logs(job.id)) == slots)
    time.sleep(3)
    suspend(server.runners())
    return job


class QueuedServer:
    """A server with `count` cases waiting behind busy slots."""

    def __init__(self, server, store, count):
        self.server, self.store = server, store
        fleet = server.fleet()
        fleet.submit(job_of(adds(1.0), *distinct_cases(0, 1))).wait()
        self.blocker = block_the_slots(server, fleet)
        for first in range(0, count, PER_JOB):
            fleet.submit(job_of(adds(1.0), *distinct_cases(first, PER_JOB)))
        eventually(lambda: self.waiting() >= count, 900, pause=1)

    def ask(self, query):
        with self.store.database.reading() as connection:
            return connection.scalar(query)

    def waiting(self):
        planned = self.ask(sa.select(sa.func.count()).where(tasks.c.state == "waiting"))
        return planned + self.ask(sa.select(sa.func.sum(jobs.c.unplanned)))

    def own_processes(self):
        scheduler = self.server.processes("ireefleet.scheduler")
        return [psutil.Process(self.server.process.pid), *scheduler]

    def megabytes(self):
        return " + ".join(f"{each.memory_info().rss / 1e6:.0f}" for each in self.own_processes())

    def milliseconds_for_a_task(self):
        def cpu_seconds():
            return sum(sum(process.cpu_times()[:2]) for process in own)

        def attempts_made():
            return self.ask(sa.select(sa.func.count()).select_from(attempts))

        own = self.own_processes()
        before, cpu = attempts_made(), cpu_seconds()
        kill(*self.server.runners())
        self.blocker.cancel()
        eventually(lambda: attempts_made() - before >= MEASURED, 600, pause=0.5)
        return 1e3 * (cpu_seconds() - cpu) / (attempts_made() - before)

    def seconds_to_restart(self):
        self.server.crash()
        start, term = time.time(), self.ask(sa.select(sa.func.max(attempts.c.term)))
        self.server.start()
        first = sa.select(sa.func.min(attempts.c.started_at)).where(attempts.c.term > term)
        return eventually(lambda: self.ask(first), 300, pause=0.5) - start


@contextmanager
def queued(count, postgres):
    url = postgres and postgres.new_database()
    options = ("--db", url) if url else ()
    with tempfile.TemporaryDirectory() as home, Server(Path(home), *options) as server:
        yield QueuedServer(server, Store.open(Settings(Path(home), url)), count)


def cost(name, postgres):
    def at(count):
        with queued(count, postgres) as server:
            return server.milliseconds_for_a_task()

    pairs = [(at(SHORT), at(LONG)) for _ in range(5)]
    short, long = map(statistics.median, zip(*pairs, strict=True))
    ratios = sorted(long / short for short, long in pairs)
    print(
        f"{name}: a task takes {short:.2f} ms with {SHORT:,} waiting, {long:.2f} ms with {LONG:,}; "
        f"{ratios[2]:.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


def memory(name, postgres):
    with queued(LONGEST, postgres) as server:
        print(f"{name}, {server.waiting():,} waiting: {server.megabytes()} MB")
        each = server.milliseconds_for_a_task()
        print(f"  {each:.2f} ms a task, and then {server.megabytes()} MB")
        print(f"  Restart to the first dispatch: {server.seconds_to_restart():.1f} s")


def main():
    parts = {"cost": cost, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with closing(Postgres()) as postgres:
        for part in [only] if only else parts:
            parts[part]("SQLite", None)
            parts[part]("PostgreSQL", postgres)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
