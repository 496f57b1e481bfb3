from pathlib import Path

import pytest

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.resolve.resolver import Resolver


@pytest.fixture
def settings(tmp_path, database_url):
    return Settings(tmp_path / "home", database_url)


@pytest.fixture
def store(settings):
    opened = Store.open(settings)
    yield opened
    opened.close()


@pytest.fixture
def submit(store, tmp_path):
    def submit(spec, submitter="someone", key=None, **options):
        packer = FilePacker(tmp_path)
        job = Resolver(PreparedSubmission([spec], packer).submission, packer.open, "1", 0).job()
        store.artifacts.commit(
            store.artifacts.stage([Path(path).read_bytes()]) for path in packer.paths.values()
        )
        return store.jobs.submit(job, packer.paths, submitter, key, **options)

    return submit
