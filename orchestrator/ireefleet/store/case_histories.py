"""The results of one program over many jobs."""

from datetime import UTC, datetime

import sqlalchemy as sa

from ireefleet.store.database import Database, Row
from ireefleet.store.labels import has_any_key, has_labels, read_labels
from ireefleet.store.schema import jobs, results
from ireefleet_jobs.changes.case_history import CaseHistory, JobOfResult, case_histories
from ireefleet_jobs.results.administration import CaseFilter
from ireefleet_jobs.results.pairing import UNNAMED
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.spec.labels import REMATCH_OF, parse_labels

_MOST_READ = 20_000
_IS_A_USERS_RUN = jobs.c.parent.is_(None) & ~jobs.c.is_removed & ~has_any_key(REMATCH_OF)
"""A bisection's trials, and a job that times two others, run old programs again."""


class CaseHistories:
    def __init__(self, database: Database) -> None:
        self._database = database

    def find(self, wanted: CaseFilter, user: str) -> list[CaseHistory]:
        """The user's own, or else everyone's, apart."""
        if found := self._of_program(wanted.name, None, wanted, user):
            return found
        # Both a program and a case may have slashes in their names.
        slashes = (index for index, mark in enumerate(wanted.name) if mark == "/")
        for index in reversed(list(slashes)):
            program, case = wanted.name[:index], wanted.name[index + 1 :]
            found = self._of_program(program, case, wanted, user)
            if found := [each for each in found if each.case == case]:
                return found
        return []

    def programs(self, limit: int = 5000) -> list[str]:
        """It hops through the index, and so never reads their results."""
        names: list[str] = []
        following = sa.select(sa.func.min(results.c.program))
        following = following.where(results.c.program > sa.bindparam("last"))
        with self._database.reading() as connection:
            while len(names) < limit and (
                name := connection.scalar(following, {"last": names[-1] if names else ""})
            ):
                names.append(name)
        return names

    def _of_program(
        self, program: str, case: str | None, wanted: CaseFilter, user: str
    ) -> list[CaseHistory]:
        query = sa.select(*jobs.c["id", "name", "submitter", "submitted_at"], results.c.body)
        query = query.join_from(results, jobs).where(
            results.c.program == program, _IS_A_USERS_RUN, has_labels(parse_labels(wanted.label))
        )
        if case:
            name = results.c.case_name
            query = query.where(name.in_([case, ""]) | name.startswith(UNNAMED))
        if wanted.target:
            query = query.where(results.c.target.in_([wanted.target, wanted.target.split(" [")[0]]))
        query = query.order_by(jobs.c.submitted_at.desc(), results.c.position.desc())
        query = query.limit(_MOST_READ)
        with self._database.reading() as connection:
            rows = connection.execute(
                query.where(jobs.c.submitter == (wanted.submitter or user))
            ).all()
            if not rows and not wanted.submitter:
                rows = connection.execute(query).all()
            labels = read_labels(connection, {row.id for row in rows})
        by_id = {row.id: _job(row, labels[row.id]) for row in {r.id: r for r in rows}.values()}
        entries = ((by_id[row.id], Result.model_validate_json(row.body)) for row in reversed(rows))
        found = case_histories(entries, is_cut_short=len(rows) == _MOST_READ)
        return [h for h in found if wanted.target in (None, h.target, h.target.split(" [")[0])]


def _job(row: Row, labels: dict[str, str]) -> JobOfResult:
    at = datetime.fromtimestamp(row.submitted_at, UTC)
    return JobOfResult(
        id=row.id, name=row.name, submitter=row.submitter, labels=labels, submitted_at=at
    )
