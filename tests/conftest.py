"""What holds for every test. The fixtures that all tiers share are in `helpers/fixtures/`."""

import gc
import os

import pytest
from hypothesis import settings

pytest_plugins = ["fixtures.fleets", "fixtures.models", "fixtures.servers", "fixtures.stores"]

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")
gc.set_threshold(50_000, 20, 20)  # With so much code loaded, each search for garbage is slow.

for name in [name for name in os.environ if name.startswith("IREEFLEET_")]:
    del os.environ[name]
for name in ("GITHUB_ACTIONS", "GITLAB_CI"):  # They would give every job labels.
    os.environ.pop(name, None)


def pytest_addoption(parser):
    parser.addoption("--executor", help="For the fleets and commands that tests start.")


def pytest_configure(config):
    if chosen := config.getoption("executor"):
        os.environ["IREEFLEET_EXECUTOR"] = chosen


@pytest.fixture(scope="session", autouse=True)
def own_device_locks(tmp_path_factory):
    """Without them, a benchmark in one test worker would stop the work of all the others."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IREEFLEET_LOCKS", str(tmp_path_factory.mktemp("locks")))
        yield
