import pytest
from services import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "home", "--max-upload=30MiB") as running:
        yield running


@pytest.fixture
def remote(server):
    with server.fleet() as fleet:
        yield fleet
