from pathlib import Path

import pytest

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.planning.workflows import workflow_job
from ireefleet_jobs.resolve.resolver import Resolver

RELEASES = [f"3.{minor}.0" for minor in range(9, 15)]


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
    def submit(spec, submitter="someone", key=None, workflow=None, **options):
        packer = FilePacker(tmp_path)
        submission = PreparedSubmission([spec], packer).submission
        resolver = Resolver(submission, packer.open, "1", 0, releases=lambda: RELEASES)
        job = workflow_job(workflow, resolver)[0] if workflow else resolver.job()
        store.artifacts.commit(
            store.artifacts.stage([Path(path).read_bytes()]) for path in packer.paths.values()
        )
        return store.jobs.submit(job, packer.paths, submitter, key, **options)

    return submit
