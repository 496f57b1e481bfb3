"""A server with a long queue: its cost for each task, its memory, and its restart after SIGKILL.

PYTHONPATH=tests python benchmarks/backlog.py [WAITING...]
"""

import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import sqlalchemy as sa
from services import Postgres, Server, kill, suspend
from support import CASES, adds, eventually, job_of

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet.store.schema import attempts, tasks

CASE = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}
PER_JOB, MEASURED = 5_000, 8_000


def block_the_slots(server, fleet):
    """With endless tasks, which are then stopped so that they leave the cores to the server."""
    slots = fleet.nodes()[0].slots
    cases = [{"inputs": "i32=0"}] * slots
    job = fleet.submit(job_of(CASES / "spin.mlir", *cases, limits={"run_timeout": "1h"}))
    eventually(lambda: sum(each.step == "verify" for each in fleet.logs(job.id)) == slots)
    time.sleep(3)
    suspend(server.runners())
    return job


def measure(server, store, count):
    def ask(query):
        with store.database.reading() as connection:
            return connection.scalar(query)

    def waiting():
        return ask(sa.select(sa.func.count()).where(tasks.c.state == "waiting"))

    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in own)

    fleet = server.fleet()
    fleet.submit(job_of(adds(1.0), CASE)).wait()
    blocker = block_the_slots(server, fleet)
    for _ in range(count // PER_JOB):
        fleet.submit(job_of(adds(1.0), *[CASE] * PER_JOB))
    eventually(lambda: waiting() >= count, 600, pause=1)

    own = [psutil.Process(server.process.pid), *server.processes("ireefleet.scheduler")]
    memory = " + ".join(f"{process.memory_info().rss / 1e6:.0f}" for process in own)
    before, cpu = waiting(), cpu_seconds()
    kill(*server.runners())
    blocker.cancel()
    eventually(lambda: before - waiting() >= MEASURED, 600, pause=1)
    cost = (cpu_seconds() - cpu) / (before - waiting())

    server.crash()
    start, term = time.time(), ask(sa.select(sa.func.max(attempts.c.term)))
    server.start()
    first = sa.select(sa.func.min(attempts.c.started_at)).where(attempts.c.term > term)
    restart = eventually(lambda: ask(first), 300, pause=0.5) - start
    return f"{before:,} waiting: {1e3 * cost:.2f} ms a task, {memory} MB, restart {restart:.1f} s"


def main(counts):
    with tempfile.TemporaryDirectory() as folder, closing(Postgres()) as postgres:
        for name in ("SQLite", "PostgreSQL"):
            for count in counts:
                home, url = (
                    Path(folder, f"{name}{count}"),
                    None if name == "SQLite" else postgres.new_database(),
                )
                with Server(home, *(("--db", url) if url else ())) as server:
                    print(name, measure(server, Store.open(Settings(home, url)), count), flush=True)


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [10_000, 100_000])
