"""What users stored with a released format opens for good. Never change the files in `formats/`."""

import json
import sqlite3
import tomllib
from contextlib import closing

import jsonschema
import pytest
from support import CASES, EXAMPLES, ROOT

import ireefleet
from ireefleet import Fleet, Report
from ireefleet_jobs.json_schema import job_schema

FIRST = ROOT / "tests/formats/1"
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


def verdicts(results):
    return [(each.label, each.outcome, each.as_expected) for each in results]


def test_a_report_of_the_first_format_is_read_whole():
    assert_keeps(Report.model_validate(STORED).model_dump(mode="json"), STORED)


def test_a_job_file_of_the_first_format_gives_the_same_verdicts(run):
    assert verdicts(run(FIRST / "job.toml").results) == verdicts(
        Report.model_validate(STORED).results
    )


def test_a_store_of_the_first_format_opens_whole_and_finishes_its_queue(tmp_path):
    with closing(sqlite3.connect(tmp_path / "fleet.db")) as database:
        database.executescript((FIRST / "store.sql").read_text())
    with Fleet(home=tmp_path) as fleet:
        report = fleet.job(STORED["job"]).report()
        assert_keeps(report.model_dump(mode="json"), STORED)
        wrong = next(result for result in report.results if result.outcome == "mismatch")
        assert wrong.arrays[0].tolist() == [2, 4]
        assert "iree-compile" in fleet.artifact(wrong.artifact).command
        fleet.reproduce(wrong.id, tmp_path / "repro")
        assert len(fleet.history("double")[0].points) == 1
        assert [user.name for user in fleet.tokens()] == ["ci"]
        assert verdicts(fleet.job("queued").wait(timeout=600).results) == verdicts(report.results)


def test_every_public_name_of_the_first_release_is_there():
    names = (FIRST / "names.txt").read_text().split()
    assert set(names) <= set(ireefleet.__all__)
    assert all(getattr(ireefleet, name).__name__ == name for name in ireefleet.__all__)


def test_the_published_schema_is_current_and_takes_the_examples_but_no_typo():
    schema = json.loads((ROOT / "docs/job.schema.json").read_text())
    assert schema == job_schema(), (
        "Run: python -m ireefleet_jobs.json_schema > docs/job.schema.json"
    )
    for path in (*EXAMPLES.rglob("*.toml"), *CASES.glob("*.toml"), FIRST / "job.toml"):
        jsonschema.validate(tomllib.loads(path.read_text()), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"program": [{"source": "a.mlir", "flag": []}]}, schema)
