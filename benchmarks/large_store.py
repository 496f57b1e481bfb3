"""Commands and pages on a store with many results, and on one with ten times as many.

PYTHONPATH=tests/helpers python benchmarks/large_store.py [RESULTS]

One real job of 1,000 cases is copied, with its tasks and attempts, as a nightly job would pile up.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa
from services import Postgres, Server
from support import IREEFLEET, adds, job_of

from ireefleet.base.settings import Settings
from ireefleet.store import Store, schema

CASE = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}
CASES = 1000


def copy_job(store, job_id, copies):
    def copy(table, where, **changes):
        columns = [changes.get(column.name, column) for column in table.c]
        connection.execute(
            sa.insert(table).from_select(table.c.keys(), sa.select(*columns).where(where))
        )

    jobs, tasks, links = schema.jobs, schema.tasks, schema.job_tasks
    attempts, results = schema.attempts, schema.results
    own = sa.select(links.c.task_id).filter_by(job_id=job_id)
    for number in copies:
        new, shift = sa.literal(f"{number:012}"), sa.literal(-number * 2 * CASES)
        with store.database.writing() as connection:
            earlier = {"submitted_at": jobs.c.submitted_at - number, "submission_key": new}
            earlier |= dict.fromkeys(("number", "place"), jobs.c.number - number)
            copy(jobs, jobs.c.id == job_id, id=new, **earlier)
            for table in (schema.job_definitions, schema.job_setups):
                copy(table, table.c.job_id == job_id, job_id=new)
            copy(tasks, tasks.c.id.in_(own), id=tasks.c.id + shift, shared_key=sa.null())
            copy(links, links.c.job_id == job_id, job_id=new, task_id=links.c.task_id + shift)
            copy(attempts, attempts.c.task_id.in_(own), task_id=attempts.c.task_id + shift)
            copy(results, results.c.job_id == job_id, job_id=new, id=new + results.c.id)
    with store.database.writing() as connection:
        if not store.database.is_sqlite:  # As its own daemon would in time.
            connection.exec_driver_sql("ANALYZE")


def median_seconds(act):
    def once():
        start = time.monotonic()
        act()
        return time.monotonic() - start

    return statistics.median(once() for _ in range(5))


def measure(server, report):
    def command(*words):
        remote = ("--server", server.url, "--token", server.TOKEN)
        return lambda: subprocess.run([IREEFLEET, *words, *remote], check=True, capture_output=True)

    def page(path):
        return lambda: http.get(path).raise_for_status()

    with server.http() as http:
        acts = {
            "jobs": command("jobs"),
            "show": command("show", report.job),
            "queue": page("/"),
            "job": page(f"/jobs/{report.job}"),
            "result": page(f"/results/{report.results[0].id}"),
            "devices": page("/devices"),
            "history": page("/history"),
            "cases": page(f"/cases?name={report.results[0].name}"),
            "compare": page(f"/compare?before={1:012}&after={report.job}"),
        }
        return {name: median_seconds(act) for name, act in acts.items()}


def main(most):
    spec = job_of(adds(1.0), CASE | {"benchmark": {"time": "20ms"}}, *[CASE] * (CASES - 1))
    with tempfile.TemporaryDirectory() as folder, closing(Postgres()) as postgres:
        for name, url in (("SQLite", None), ("PostgreSQL", postgres.new_database())):
            with Server(home := Path(folder, name), *(("--db", url) if url else ())) as server:
                report, store = server.fleet().submit(spec).wait(), Store.open(Settings(home, url))
                copy_job(store, report.job, range(1, most // 10 // CASES))
                small = measure(server, report)
                copy_job(store, report.job, range(most // 10 // CASES, most // CASES))
                large = measure(server, report)
                figures = (
                    f"{k} {1e3 * large[k]:.0f} ms ({large[k] / small[k]:.2f}×)" for k in small
                )
                print(f"{name}, {most:,} results against a tenth: {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
