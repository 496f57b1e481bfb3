import pytest
from browsing import chromium, page_of
from services import Server
from support import eventually


@pytest.fixture
def cli(installed_cli):
    return installed_cli


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server") / "home", "--max-upload=30MiB") as running:
        yield running


@pytest.fixture
def remote(server):
    with server.fleet() as fleet:
        yield fleet


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, server, remote):
    eventually(remote.nodes)
    with page_of(browser, server.url) as opened:
        yield opened
