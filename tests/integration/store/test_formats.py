"""What users stored with a released format opens for good. Never change the files in `formats/`."""

import hashlib
import json
import sqlite3
import tomllib
from contextlib import closing

import jsonschema
import pytest
import sqlalchemy as sa
from alembic import command, config
from support import CASES, EXAMPLES, ROOT, job_of, only

import ireefleet
from ireefleet import Fleet, Report
from ireefleet.base.settings import Settings
from ireefleet.store import Store, statistics
from ireefleet.store.database import database_url as url_of
from ireefleet_jobs.spec.json_schema import job_schema

FIRST = ROOT / "tests/formats/1"
CACHED_FAILURE = ROOT / "tests/formats/1-cached-failure/store.sql"
STORED = json.loads((FIRST / "report.json").read_text())


def assert_keeps(new, old):
    """Later releases may add keys."""
    if isinstance(old, dict):
        for key in old:
            assert_keeps(new[key], old[key])
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_keeps(*pair)
    else:
        assert new == old


@pytest.fixture
def database_url(empty_database_url):
    return empty_database_url


def verdicts(results):
    return [(each.label, each.outcome, each.as_expected) for each in results]


def restore(dump, home, database_url=None):
    """A dump of SQLite's as a store of revision 0001. Its rows are copied into PostgreSQL."""
    with closing(sqlite3.connect(home / "fleet.db")) as database:
        database.executescript(dump.read_text())
    if not database_url:
        return
    old, new = (sa.create_engine(url_of(Settings(home, url))) for url in (None, database_url))
    with old.connect() as source, new.begin() as target:
        alembic = config.Config(attributes={"connection": target})
        alembic.set_main_option("script_location", "ireefleet.store:migrations")
        command.upgrade(alembic, "0001")
        (schema := sa.MetaData()).reflect(target)
        for table in schema.sorted_tables:
            target.execute(table.delete())
            if rows := source.execute(sa.select(table)).mappings().all():
                target.execute(table.insert(), rows)
            if (serial := table.autoincrement_column) is not None:
                sequence = sa.func.pg_get_serial_sequence(table.name, serial.name)
                target.execute(sa.select(sa.func.setval(sequence, sa.func.max(serial))))
    old.dispose()
    new.dispose()


def test_nothing_that_was_released_has_been_edited():
    for line in (ROOT / "tests/formats/released.sha256").read_text().splitlines():
        digest, path = line.split()
        assert hashlib.sha256((ROOT / path).read_bytes()).hexdigest() == digest, (
            f"{path} is released. Undo the change, and add a migration or a fixture beside it."
        )


def test_a_report_of_the_first_format_is_read_whole():
    assert_keeps(Report.model_validate(STORED).model_dump(mode="json"), STORED)


def test_a_job_file_of_the_first_format_gives_the_same_verdicts(run):
    assert verdicts(run(FIRST / "job.toml").results) == verdicts(
        Report.model_validate(STORED).results
    )


def test_a_store_of_the_first_format_opens_whole_and_finishes_its_queue(tmp_path, database_url):
    restore(FIRST / "store.sql", tmp_path, database_url)
    with Fleet(home=tmp_path, db=database_url) as fleet:
        report = fleet.job(STORED["job"]).report()
        assert_keeps(report.model_dump(mode="json"), STORED)
        wrong = next(result for result in report.results if result.outcome == "mismatch")
        assert wrong.arrays[0].tolist() == [2, 4]
        assert "iree-compile" in fleet.artifact(wrong.artifact).command
        fleet.reproduce(wrong.id, tmp_path / "repro")
        assert len(fleet.history("double")[0].points) == 1
        assert [user.name for user in fleet.tokens()] == ["ci"]
        assert verdicts(fleet.job("queued").wait(timeout=600).results) == verdicts(report.results)


def test_a_failure_that_the_first_format_cached_is_tried_again(tmp_path, database_url):
    """Its node had lost its TMPDIR during the job `struck`, and `after` got the cached error."""
    restore(CACHED_FAILURE, tmp_path, database_url)
    with closing(Store.open(Settings(tmp_path, database_url))) as store:
        with store.database.reading() as connection:
            cached = "SELECT label FROM tasks WHERE step = 'compile' AND shared_key IS NOT NULL"
            assert connection.scalars(sa.text(cached)).all() == ["double on vmvx"]
        figures = statistics.measure(store.database)
    assert dict(figures.cache_hits) == {"import": 2, "compile": 1}
    assert sum(row[-1] for row in figures.attempts) == 5
    with Fleet(home=tmp_path, db=database_url) as fleet:
        job = fleet.job("after")
        assert "failed to generate temporary file" in only(job.report()).message
        job.retry()
        assert only(job.wait(timeout=600)).outcome == "passed"
        same = job_of((FIRST / "double.mlir").read_text(), target={"arch": "x86_64"})
        assert only(fleet.submit(same).wait(timeout=600)).outcome == "ran"
        assert only(fleet.job("struck").report()).outcome == "error"


def test_every_public_name_of_the_first_release_is_there():
    names = (FIRST / "names.txt").read_text().split()
    assert set(names) <= set(ireefleet.__all__)
    assert all(getattr(ireefleet, name).__name__ == name for name in ireefleet.__all__)


def test_the_published_schema_is_current_and_takes_the_examples_but_no_typo():
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert schema == job_schema(), (
        "Run: python -m ireefleet_jobs.spec.json_schema > docs/job.schema.json"
    )
    for path in (*EXAMPLES.rglob("*.toml"), *CASES.glob("*.toml"), FIRST / "job.toml"):
        jsonschema.validate(tomllib.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"program": [{"source": "a.mlir", "flag": []}]}, schema)
