import pytest

from ireefleet.packing import Packer
from ireefleet.settings import Settings
from ireefleet.sources import prepare
from ireefleet.store import Store
from ireefleet_jobs.resolve import Resolver


@pytest.fixture
def settings(tmp_path):
    return Settings(tmp_path / "home")


@pytest.fixture
def store(settings):
    opened = Store.open(settings)
    yield opened
    opened.close()


@pytest.fixture
def submit(store, tmp_path):
    def submit(spec, submitter="someone"):
        packer = Packer(tmp_path)
        return store.jobs.submit(
            Resolver(prepare([spec], packer), packer.open, "1", 0).job(), submitter
        )

    return submit
