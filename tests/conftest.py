import os
from contextlib import closing

import pytest
from hypothesis import settings
from services import PgBouncer, Postgres, Seaweed
from support import Cli, processes_of, require

from ireefleet import Fleet

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("IREEFLEET_")]:
    del os.environ[name]
for name in ("GITHUB_ACTIONS", "GITLAB_CI"):  # They would give every job labels.
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--executor", help="For the fleets and commands that tests start.")


def pytest_configure(config):
    if chosen := config.getoption("executor"):
        os.environ["IREEFLEET_EXECUTOR"] = chosen


@pytest.fixture(scope="session")
def executor():
    return os.environ.get("IREEFLEET_EXECUTOR", "local")


@pytest.fixture(scope="session")
def fleet_home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="session")
def fleet(fleet_home):
    """One embedded fleet for every test that does not break it."""
    with pytest.MonkeyPatch.context() as patch, Fleet(home=fleet_home) as shared:
        patch.setenv("A_SECRET_TOKEN", "hunter2")
        yield shared


@pytest.fixture(scope="session")
def run(fleet):
    return lambda *sources: fleet.submit(*sources).wait(timeout=600)


@pytest.fixture(scope="session")
def device_kinds(fleet):
    return {device.kind for node in fleet.nodes() for device in node.devices}


@pytest.fixture
def vulkan(device_kinds):
    require("vulkan" in device_kinds, "a Vulkan driver: apt-get install mesa-vulkan-drivers")


@pytest.fixture
def cli(tmp_path):
    yield Cli(tmp_path / "home", tmp_path)
    left = processes_of(tmp_path / "home")
    for process in left:
        process.kill()
    assert not left


@pytest.fixture(scope="session")
def postgres():
    require(Postgres.BIN, "PostgreSQL: apt-get install postgresql")
    with closing(Postgres()) as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    require(PgBouncer.PROGRAM, "PgBouncer: apt-get install pgbouncer")
    with closing(PgBouncer(postgres)) as pooler:
        yield pooler


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    require(
        Seaweed.WEED, "an S3 server: micromamba create -p .venv/seaweedfs -c conda-forge seaweedfs"
    )
    with closing(Seaweed(tmp_path_factory.mktemp("s3"))) as server:
        yield server


@pytest.fixture
def bucket(seaweed, monkeypatch):
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return seaweed.new_bucket()


@pytest.fixture(params=["sqlite", "postgresql"])
def database_url(request):
    """A test may also ask for `pgbouncer`."""
    server = {"postgresql": "postgres", "pgbouncer": "pgbouncer"}.get(request.param)
    return server and request.getfixturevalue(server).new_database()
