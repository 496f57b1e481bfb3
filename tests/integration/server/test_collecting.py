"""`gc` and holds, through a server."""

import pytest
import sqlalchemy as sa

from ireefleet import RequestError
from ireefleet.store.schema import job_holds


@pytest.mark.parametrize("rule", [{"older_than": 30}, {"logs_older_than": "6M"}, {"max_size": 50}])
def test_a_rule_with_two_readings_is_refused_in_python_and_over_http(server, remote, rule):
    with pytest.raises(RequestError, match="could mean"):
        remote.gc(**rule, dry_run=True)
    reply = server.http().post("/api/v1/gc", json=rule | {"dry_run": True})
    assert (reply.is_client_error, "could mean" in reply.json()["message"]) == (True, True)


def test_a_rule_with_units_reaches_the_server(remote):
    assert remote.gc("30d", "1TiB", results_older_than="1y", dry_run=True).dry_run


def test_a_viewer_holds_jobs_for_as_long_as_its_block_lasts(server, remote):
    def holders():
        with server.store.database.reading() as connection:
            return connection.scalars(sa.select(job_holds.c.submitter)).all()

    with server.fleet(remote.create_token("onlooker", "view")) as viewer, viewer.holding():
        assert holders() == ["onlooker"]
    assert holders() == []
