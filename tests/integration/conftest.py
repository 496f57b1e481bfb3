import shutil

import pytest

from ireefleet.base.settings import Settings


@pytest.fixture(scope="session")
def server(tmp_path_factory, migrated_sqlite):
    """The routes, served from this process. It has no scheduler, so its jobs stay queued."""
    from routes import InProcessServer

    home = tmp_path_factory.mktemp("routes")
    shutil.copy(migrated_sqlite, home)
    with InProcessServer(Settings(home), max_upload=30 << 20) as running:
        yield running


@pytest.fixture
def remote(server):
    with server.fleet() as fleet:
        yield fleet
