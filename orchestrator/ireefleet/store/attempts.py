"""The starts and ends of attempts and tasks, gathered so that a pass writes each kind at once."""

import time
from collections.abc import Collection, Iterable
from typing import NamedTuple

import sqlalchemy as sa

from ireefleet.store.artifacts import Artifacts, StagedArtifact
from ireefleet.store.database import Database, SupersededError
from ireefleet.store.schema import attempts, task_artifacts, tasks
from ireefleet_jobs.base.text import printable
from ireefleet_jobs.protocol.tasks import Answer, FinishedTask, Reply

_Row = dict[str, object]
_THE_ATTEMPT = (attempts.c.task_id == sa.bindparam("task")) & (
    attempts.c.number == sa.bindparam("nth")
)
_FORGET = sa.delete(attempts).where(_THE_ATTEMPT)
_END = sa.update(attempts).where(
    _THE_ATTEMPT, attempts.c.term == sa.bindparam("of_term"), attempts.c.outcome.is_(None)
)
_CHANGE = (
    sa.update(tasks)
    .where(tasks.c.id == sa.bindparam("task"))
    .values(shared_key=sa.case((sa.bindparam("is_shared", type_=sa.Boolean), tasks.c.shared_key)))
)
_FINISH = _CHANGE.where(tasks.c.state != "done")
_START, _NOTE_MADE = sa.insert(attempts), sa.insert(task_artifacts)


_HOLDER = tasks.alias()
_EVICT = (
    sa.update(tasks)
    .where(tasks.c.shared_key == sa.bindparam("key"), tasks.c.state == "done")
    .where(tasks.c.has_failed | sa.bindparam("is_cached", type_=sa.Boolean))
    .values(shared_key=None)
)
_SHARE = (
    sa.update(tasks)
    .where(tasks.c.id == sa.bindparam("task"), sa.bindparam("is_cached", type_=sa.Boolean))
    .where(~sa.exists().where(_HOLDER.c.shared_key == sa.bindparam("key")))
    .values(shared_key=sa.bindparam("key"))
)


class EndedAttempt(NamedTuple):
    outcome: str
    is_counted: bool
    device_id: str | None
    code: str | None
    message: str | None


class AttemptWriter:
    """Nothing is in the store before `flush`. An attempt never starts and ends in one pass."""

    def __init__(
        self, database: Database, artifacts: Artifacts, connection: sa.Connection, term: int
    ) -> None:
        self._database, self._artifacts = database, artifacts
        self._connection, self._term = connection, term
        self._forgotten: list[_Row] = []
        self._ended: list[_Row] = []
        self._started: list[_Row] = []
        self._moved: dict[int, _Row] = {}
        self._finished: list[_Row] = []
        self._replacing: list[_Row] = []
        self._made: list[tuple[int, StagedArtifact]] = []
        self._touched: set[int] = set()
        self.unwritable: dict[int, Exception] = {}
        """The tasks whose rows the database refused. Their jobs cannot go on."""

    def start(self, task_id: int, number: int, node: str, device_id: str | None) -> None:
        row = {"task_id": task_id, "number": number, "node": node, "device_id": device_id}
        self._started.append(row | {"term": self._term, "started_at": time.time()})
        self.move_task(task_id, "running")

    def end(
        self,
        task_id: int,
        number: int,
        outcome: str,
        span: tuple[float, float],
        reply: Reply | None = None,
        is_counted: bool = False,
    ) -> None:
        failure = reply.answer.failure if reply else None
        self._touched.add(task_id)
        self._ended.append({
            "task": task_id,
            "nth": number,
            "of_term": self._term,
            "outcome": outcome,
            "started_at": span[0],
            "finished_at": span[1],
            "code": failure and failure.code.value,
            "is_counted": is_counted,
            "command": reply and printable(reply.command),
            "log": reply and reply.log,
            "message": failure and printable(failure.message),
        })  # fmt: skip

    def forget(self, task_id: int, number: int) -> None:
        self._forgotten.append({"task": task_id, "nth": number})

    def move_task(self, task_id: int, state: str) -> None:
        self._touched.add(task_id)
        self._moved[task_id] = {"task": task_id, "state": state, "is_shared": state != "cancelled"}

    def finish_task(
        self, done: FinishedTask[Answer], made: Iterable[StagedArtifact], *, cache: bool
    ) -> None:
        answer = done.answer.model_dump_json()
        self._touched.add(done.task_id)
        self._made += ((done.task_id, each) for each in made)
        self._moved.pop(done.task_id, None)
        self._finished.append({
            "task": done.task_id,
            "state": "done",
            "is_shared": cache,
            "has_failed": done.answer.failure is not None,
            "answer": answer,
            "node": done.node,
            "device_id": done.device_id,
        })  # fmt: skip

    def replace_cached(self, key: str, task_id: int, *, is_cached: bool) -> None:
        """Put a finished task in the place of the one with this key. If its own answer may not be
        cached, a failure there still goes. Equal work that is in flight keeps the place."""
        self._replacing.append({"task": task_id, "key": key, "is_cached": is_cached})

    def flush(self) -> None:
        """Write all, or raise `SupersededError` if an attempt was not running in this term."""
        if not self._touched:
            return
        self.unwritable |= self._database.together_or_apart(
            self._connection, self._touched, self._write
        )
        for task_id in self._touched & self.unwritable.keys():
            self._connection.execute(
                _CHANGE, {"task": task_id, "state": "cancelled", "is_shared": False}
            )
        for rows in (self._forgotten, self._ended, self._started, self._finished, self._replacing):
            rows.clear()
        self._moved = {}
        self._made = []
        self._touched = set()

    def _write(self, task_ids: Collection[int]) -> None:
        def write(statement: sa.Executable, rows: Iterable[_Row], key: str = "task") -> int:
            """Write these tasks' rows, and give how many of them it failed to find."""
            chosen = [row for row in rows if row[key] in task_ids]
            found = self._connection.execute(statement, chosen).rowcount if chosen else 0
            return len(chosen) - found

        write(_FORGET, self._forgotten)
        if write(_END, self._ended):
            raise SupersededError("an attempt was over already")
        write(_START, self._started, "task_id")
        write(_CHANGE, self._moved.values())
        if write(_FINISH, self._finished):
            raise SupersededError("a task was finished already")
        write(_EVICT, self._replacing)
        write(_SHARE, self._replacing)
        made = [(id, staged) for id, staged in self._made if id in task_ids]
        self._artifacts.add(self._connection, (staged for _, staged in made))
        write(_NOTE_MADE, ({"task_id": id, "digest": each.digest} for id, each in made), "task_id")
