"""The times of cases across jobs."""

from collections.abc import Iterable
from datetime import UTC, datetime

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import timings
from ireefleet_jobs.history import Point, Series
from ireefleet_jobs.report import Result
from ireefleet_jobs.text import counted, printable

_MOST_READ = 20_000
_MOST_POINTS = 200


def record_timings(
    database: Database, connection: sa.Connection, results: Iterable[tuple[str, Result]]
) -> None:
    """Each with its job's id."""
    rows, now = [], datetime.now(UTC)
    for job_id, result in results:
        if timing := result.timing:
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
                at=now, job=job_id, result=result.id, toolchain=result.toolchain or "", **figures
            )
            row = {"result_id": result.id, "program": result.program, "at": now.timestamp()}
            rows.append(
                row | {"series": series.model_dump_json(), "point": point.model_dump_json()}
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

    def _points(self, program: str) -> dict[str, list[Point]]:
        """The latest points, oldest first, by the JSON of their series."""
        query = sa.select(*timings.c["series", "point"]).filter_by(program=printable(program))
        found: dict[str, list[Point]] = {}
        with self._database.reading() as connection:
            for series, point in connection.execute(
                query.order_by(timings.c.at.desc()).limit(_MOST_READ)
            ):
                if len(points := found.setdefault(series, [])) < _MOST_POINTS:
                    points.insert(0, Point.model_validate_json(point))
        return found

    def series(self, name: str, target: str | None) -> list[Series]:
        """`name` is a program's, or PROGRAM/CASE."""
        case, by_series = "", self._points(name)
        if not by_series:
            program, _, case = name.rpartition("/")
            by_series = self._points(program)
        found = ((Series.model_validate_json(key), by_series[key]) for key in sorted(by_series))
        return [
            series.with_points(points)
            for series, points in found
            if case in ("", series.case)
            and target in (None, series.target, series.target.partition(" [")[0])
        ]
