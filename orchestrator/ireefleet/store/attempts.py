"""The starts and ends of attempts and tasks, gathered so that a pass writes each kind at once."""

import time
from collections.abc import Iterable

import sqlalchemy as sa

from ireefleet.store.artifacts import Artifacts, Staged
from ireefleet.store.lease import SupersededError
from ireefleet.store.schema import attempts, task_artifacts, tasks
from ireefleet_jobs.answers import Answer
from ireefleet_jobs.orders import Reply
from ireefleet_jobs.tasks import Done
from ireefleet_jobs.text import printable

_Row = dict[str, object]
_THE_ATTEMPT = (attempts.c.task_id == sa.bindparam("task")) & (
    attempts.c.number == sa.bindparam("nth")
)
_FORGET = sa.delete(attempts).where(_THE_ATTEMPT)
_END = (
    sa.update(attempts)
    .where(_THE_ATTEMPT, attempts.c.term == sa.bindparam("of_term"), attempts.c.outcome.is_(None))
    .values(
        started_at=sa.func.coalesce(sa.bindparam("began", type_=sa.Double), attempts.c.started_at)
    )
)
_CHANGE = (
    sa.update(tasks)
    .where(tasks.c.id == sa.bindparam("task"))
    .values(shared_key=sa.case((sa.bindparam("is_shared", type_=sa.Boolean), tasks.c.shared_key)))
)
_START, _NOTE_MADE = sa.insert(attempts), sa.insert(task_artifacts)


class AttemptBook:
    """Nothing is in the store before `flush`. An attempt never starts and ends in one pass."""

    def __init__(self, artifacts: Artifacts, connection: sa.Connection, term: int) -> None:
        self._artifacts, self._connection, self._term = artifacts, connection, term
        self._forgotten: list[_Row] = []
        self._ended: list[_Row] = []
        self._started: list[_Row] = []
        self._moved: dict[int, _Row] = {}
        self._finished: list[_Row] = []
        self._made: list[tuple[int, Staged]] = []

    def start(self, task_id: int, number: int, node: str, device_id: str | None) -> None:
        row = {"task_id": task_id, "number": number, "node": node, "device_id": device_id}
        self._started.append(row | {"term": self._term, "started_at": time.time()})
        self.move_task(task_id, "running")

    def end(self, task_id: int, number: int, outcome: str, reply: Reply | None = None) -> None:
        began, ended = (reply and reply.span) or (None, time.time())
        failure = reply and reply.answer.failure
        self._ended.append({
            "task": task_id,
            "nth": number,
            "of_term": self._term,
            "outcome": outcome,
            "began": began,
            "finished_at": ended,
            "command": reply and printable(reply.command),
            "log": reply and reply.log,
            "message": failure and printable(failure.message),
        })  # fmt: skip

    def forget(self, task_id: int, number: int) -> None:
        self._forgotten.append({"task": task_id, "nth": number})

    def move_task(self, task_id: int, state: str) -> None:
        self._moved[task_id] = {"task": task_id, "state": state, "is_shared": state != "cancelled"}

    def finish_task(self, done: Done[Answer], made: Iterable[Staged], *, cache: bool) -> None:
        self._made += ((done.task_id, each) for each in made)
        self._moved.pop(done.task_id, None)
        self._finished.append({
            "task": done.task_id,
            "state": "done",
            "is_shared": cache,
            "has_failed": done.answer.failure is not None,
            "answer": done.answer.model_dump_json(),
            "node": done.node,
            "device_id": done.device_id,
        })  # fmt: skip

    def flush(self) -> None:
        """Raises `SupersededError` unless each attempt that ended was running, in this term."""
        self._write(_FORGET, self._forgotten)
        if (count := len(self._ended)) != self._write(_END, self._ended):
            raise SupersededError(f"of {count} attempts, some were over")
        self._write(_START, self._started)
        self._write(_CHANGE, list(self._moved.values()))
        self._write(_CHANGE, self._finished)
        self._artifacts.add(self._connection, (staged for _, staged in self._made))
        self._write(_NOTE_MADE, [{"task_id": id, "digest": each.digest} for id, each in self._made])
        self._moved.clear()
        self._made.clear()

    def _write(self, statement: sa.Insert | sa.Update | sa.Delete, rows: list[_Row]) -> int:
        count = self._connection.execute(statement, rows).rowcount if rows else 0
        rows.clear()
        return count
