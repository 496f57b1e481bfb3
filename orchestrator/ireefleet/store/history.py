"""The times of cases across jobs."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import sqlalchemy as sa

from ireefleet.store.database import Database, Row, in_batches
from ireefleet.store.labels import read_labels
from ireefleet.store.schema import jobs, timings
from ireefleet_jobs.base.text import counted, printable
from ireefleet_jobs.planning.flow import Verdict
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.timing.history import Point, Series

_MOST_READ = 20_000
_MOST_POINTS = 200


def record_timings(
    database: Database,
    connection: sa.Connection,
    results: Iterable[tuple[Row, Verdict, Result]],
) -> None:
    """Each with its job's row. A rematch times old builds, which are no news of a program."""
    rows, now = [], datetime.now(UTC)
    for job, verdict, result in results:
        if (timing := result.timing) and not job.is_rematch:
            threads = f", {counted(timing.threads, 'thread')}" if timing.threads else ""
            series = Series(
                program=result.program,
                case=result.case or "",
                target=result.column,
                device_id=result.device_id or "",
                method=f"{timing.hardware}, {timing.mode}{threads}",
            )
            figures = timing.model_dump(
                include={"median_ms", "ci_low_ms", "ci_high_ms", "is_noisy"}
            )
            point = Point(
                at=now, job=job.id, result=result.id, toolchain=result.toolchain or "", **figures
            )
            row = {"result_id": result.id, "program": result.program, "at": now.timestamp()}
            row |= {"submitter": job.submitter, "job_name": "" if job.origin else job.name}
            row |= {"source_path": verdict.source[0], "source_digest": verdict.source[1]}
            rows.append(
                row
                | {
                    "series": series.model_dump_json(),
                    "point": point.model_dump_json(exclude_defaults=True),
                }
            )
    if rows:
        connection.execute(database.insert_or_replace(timings), rows)


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    def programs(self, limit: int = 1000) -> list[str]:
        """Those that were timed. It hops through the index, and so never reads their timings."""
        names: list[str] = []
        with self._database.reading() as connection:
            while len(names) < limit:
                later = timings.c.program > (names[-1] if names else "")
                if (
                    name := connection.scalar(
                        sa.select(sa.func.min(timings.c.program)).where(later)
                    )
                ) is None:
                    break
                names.append(name)
        return names

    def series(self, name: str, target: str | None, user: str = "") -> list[Series]:
        """`name` is a program's, or PROGRAM/CASE. The user's own, or else everyone's, apart."""
        case, rows = "", self._latest(name, user)
        if not rows:
            program, _, case = name.rpartition("/")
            rows = self._latest(program, user)
        groups: dict[tuple[str, str, int], list[Row]] = {}
        for row, program_number in zip(rows, _tell_programs_apart(rows), strict=True):
            groups.setdefault((row.submitter, row.series, program_number), []).append(row)
        found = []
        for (submitter, described, _), group in sorted(groups.items()):
            series = Series.model_validate_json(described)
            targets = (None, series.target, series.target.partition(" [")[0])
            if case in ("", series.case) and target in targets:
                points = [Point.model_validate_json(row.point) for row in group[:_MOST_POINTS]]
                whose = series.replace(submitter=submitter, source=group[0].source_path)
                found.append(whose.with_points(points[::-1]))
        return self._with_their_jobs(found)

    def _with_their_jobs(self, found: list[Series]) -> list[Series]:
        about: dict[str, dict[str, object]] = {}
        with self._database.reading() as connection:
            labels = read_labels(connection, (p.job for series in found for p in series.points))
            for batch in in_batches(labels):
                rows = connection.execute(
                    sa.select(*jobs.c["id", "name"]).where(jobs.c.id.in_(batch))
                )
                about |= {id: {"job_name": name, "labels": labels[id]} for id, name in rows}
        return [
            series.replace(points=[p.replace(**about.get(p.job, {})) for p in series.points])
            for series in found
        ]

    def _latest(self, program: str, user: str) -> Sequence[Row]:
        """Newest first."""
        query = sa.select(timings).filter_by(program=printable(program))
        query = query.order_by(timings.c.at.desc()).limit(_MOST_READ)
        with self._database.reading() as connection:
            own = connection.execute(query.where(timings.c.submitter == user)).all()
            return own or connection.execute(query).all()


def _tell_programs_apart(rows: Sequence[Row]) -> list[int]:
    """A number for each row. Rows are of one program if a chain of shared marks joins them: the
    job's stated name, the source's path, or its content. So it may move, or be edited, over time.
    """
    joined = list(range(len(rows)))

    def root_of(index: int) -> int:
        while joined[index] != index:
            joined[index] = joined[joined[index]]
            index = joined[index]
        return index

    first_with: dict[tuple[str, int, str], int] = {}
    for index, row in enumerate(rows):
        for kind, mark in enumerate((row.job_name, row.source_path, row.source_digest)):
            if mark:
                first = first_with.setdefault((row.submitter, kind, mark), index)
                joined[root_of(index)] = root_of(first)
    return [root_of(index) for index in range(len(rows))]
