from pathlib import Path

import pytest
from stage import VMVX, Stage
from support import adds, job_of

from ireefleet.base.settings import Settings
from ireefleet.store import Store
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.base.faults import Failure, Fault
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


@pytest.fixture
def finish(store, submit):
    """Runs a job on the stand-in cluster, with a fault at one step if asked, and gives its id."""
    stage, constants = Stage(store), iter(range(1000))

    def finish(program="p", fault=None, step="verify", by="someone", **labels):
        source = adds(float(next(constants)))
        job = submit(job_of(source, target=VMVX, program={"name": program}, labels=labels), by)

        def answer(order):
            if fault and order.request.step == step:
                return order.request.answer_type(failure=Failure.of(Fault(fault), "It broke."))
            return None

        stage.finish(job, answer)
        return job

    finish.stage = stage
    return finish
