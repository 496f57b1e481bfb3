"""A stand-in for the scheduler, which stores jobs with the results that a test makes up."""

import itertools
from types import SimpleNamespace

import sqlalchemy as sa
from made_up import result

from ireefleet import Fleet
from ireefleet.client.connection import Connection
from ireefleet.service.service import FleetService
from ireefleet.store.history import outdate_later_trends
from ireefleet.store.results import add_results
from ireefleet.store.schema import jobs
from ireefleet_jobs.planning.flow import Position, Verdict
from ireefleet_jobs.resolve.job import Job, JobLimits, JobProgram, JobTarget, Model
from ireefleet_jobs.results.administration import User
from ireefleet_jobs.results.filters import CaseFilter

_TARGET = {"arch": None, "flags": (), "files": {}, "on": {}, "spread": "any", "run": True}
_PROGRAM = {"flags": (), "files": {}, "parameters": (), "cases": (), "benchmark": None, "xfail": {}}
_LIMITS = JobLimits(compile_timeout=1, run_timeout=1, device_timeout=0, memory=1)


class Nightlies:
    def __init__(self, store, settings):
        self.store = store
        service = FleetService(store, settings, User(name="root", role="admin"), True)
        self.fleet = Fleet._over(Connection(SimpleNamespace(api=service, close=lambda: None)))
        self._edits = itertools.count()

    def __call__(
        self,
        outcomes="passed",
        *,
        name="nightly",
        origin="",
        by="someone",
        source=None,
        targets=({},),
        toolchain="3.14.0",
        selection="",
        fields=(),
        state=None,
        **labels,
    ):
        """`outcomes` is by program, or that of the program `p`. With no `source`, it is new."""
        outcomes = {"p": outcomes} if isinstance(outcomes, str) else outcomes
        source = source or f"edit {next(self._edits)}"
        model = Model(frontend="mlir", name="m", files={"m": source})
        devices = [{"device": "cpu"} | each for each in targets]
        job = Job(
            **dict.fromkeys(("cache", "import_only", "keep_outputs"), False),
            name=name,
            priority=0,
            labels=labels,
            selection=selection,
            targets=[
                JobTarget(**_TARGET | each, name=each["device"], toolchain=toolchain)
                for each in devices
            ],
            programs=[
                JobProgram(**_PROGRAM, name=program, model=model, targets=(), limits=_LIMITS)
                for program in outcomes
            ],
        )
        job_id = self.store.jobs.submit(job, [], by, origin=origin)
        verdicts = []
        for (program, outcome), target in itertools.product(outcomes.items(), job.targets):
            usual = {"toolchain": toolchain, "device_id": "one"}
            usual["fingerprint"] = f"{program} {target.name} {source} {toolchain}"
            made = result(outcome, program, target=target.name, **usual | dict(fields))
            verdicts.append((job_id, Verdict(Position(len(verdicts), 0), made)))
        with self.store.database.writing() as connection:
            add_results(connection, verdicts)
        if state != "running":
            has_failed = not all(verdict.result.as_expected for _, verdict in verdicts)
            self.end(job_id, state or ("failed" if has_failed else "succeeded"))
        return job_id

    def end(self, job_id, state="failed"):
        ending = sa.update(jobs).filter_by(id=job_id)
        with self.store.database.writing() as connection:
            connection.execute(ending.values(state=state, finished_at=jobs.c.submitted_at))
            outdate_later_trends(connection, job_id)

    def report(self, job_id):
        return self.store.views.report(job_id)

    def gate(self, job_id, baseline="branch=main", **options):
        return self.fleet.gate(self.report(job_id), baseline, **options)

    def history(self, name="p", **wanted):
        return self.store.history.verdicts(CaseFilter(name=name, **wanted), "someone")[0]
