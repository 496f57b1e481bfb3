"""Put work that was done elsewhere into a new store's cache."""

import time
from collections.abc import Mapping

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import tasks
from ireefleet_jobs.protocol.records import TaskRecord


def add_to_cache(database: Database, works: Mapping[str, TaskRecord]) -> None:
    """By their keys. Any failure among them stands too, since nothing can be done again there."""
    rows = [
        {
            "id": id,
            "shared_key": key,
            "step": work.request.step.value,
            "label": "",
            "state": "done",
            "has_failed": work.answer.failure is not None,
            "created_at": time.time(),
            "request": work.request.model_dump_json(),
            "answer": work.answer.model_dump_json(),
        }
        for id, (key, work) in enumerate(works.items(), start=1)
    ]
    with database.writing() as connection:
        connection.execute(sa.insert(tasks), rows)
