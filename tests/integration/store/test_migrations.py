"""A database that has no tables gets them, whoever opens it."""

import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from ireefleet.base.settings import Settings
from ireefleet.store import schema

pytestmark = pytest.mark.parametrize(
    "empty_database_url", ["sqlite", "postgresql", "pgbouncer"], indirect=True
)


@pytest.fixture
def settings(tmp_path, empty_database_url):
    return Settings(tmp_path / "home", empty_database_url)


def test_the_migrations_make_exactly_the_schema(store):
    with store.database.reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


@pytest.mark.slow
def test_many_processes_may_open_a_new_store_at_once(settings):
    script = (
        "import sys; from ireefleet import Fleet; Fleet(home=sys.argv[1], db=sys.argv[2]).jobs()"
    )
    openers = [
        subprocess.Popen([sys.executable, "-c", script, settings.home, settings.db or ""])
        for _ in range(3)
    ]
    assert [each.wait() for each in openers] == [0] * 3
