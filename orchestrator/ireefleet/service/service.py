"""What one user may do with a store. A server and an embedded fleet both go through this."""

import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from ireefleet.reports.files import zipped
from ireefleet.service.administration import AdministrationService
from ireefleet_jobs.base.errors import (
    MissingFilesError,
    NotFoundError,
    RequestError,
)
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.changes.history import CaseHistory, Series
from ireefleet_jobs.planning.workflows import job_of, workflow_job
from ireefleet_jobs.protocol.records import JobRecord
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.resolve.resubmitting import resubmitted
from ireefleet_jobs.results.administration import (
    BaselineFilter,
    CaseFilter,
    JobFilter,
    JobHold,
    Role,
    rematches_of,
)
from ireefleet_jobs.results.changes import Diff, GateRecord
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import (
    NO_SCHEDULER,
    ArtifactRecord,
    AttemptLog,
    FoundBaseline,
    JobState,
    JobSummary,
    Progress,
    Report,
    Span,
)
from ireefleet_jobs.spec.frontends import is_mlir_text
from ireefleet_jobs.spec.job_spec import JobSpec
from ireefleet_jobs.spec.labels import REMATCH_OF
from ireefleet_jobs.spec.requests import JobComparison, Resubmission, Submission
from ireefleet_workers.attempts.blobs import lack_of_room
from ireefleet_workers.base.software import installed_toolchain, known_flags, own_build

W = TypeVar("W", JobSummary, Progress, Report)

_DEVICE_TIMEOUT_ON_A_SERVER = 600.0
_SCHEDULER_STARTS = "No scheduler is running. The server is starting one."


class FleetService(AdministrationService):
    """Jobs and their files."""

    def missing(self, digests: Iterable[Digest]) -> set[Digest]:
        self._require(Role.SUBMIT)
        self.store.artifacts.hold(digests := list(digests), self.user.name)
        return self.store.artifacts.missing(digests)

    def receive(self, files: Mapping[Digest, Iterable[bytes]]) -> None:
        self._require(Role.SUBMIT)
        staged = [self.store.artifacts.stage(chunks) for chunks in files.values()]
        if wrong := files.keys() - {each.digest for each in staged}:
            raise RequestError(
                f"The content is not {min(wrong)}: its file changed on the way. Try again."
            )
        self.store.artifacts.hold(files, self.user.name)
        self.store.artifacts.commit(staged)

    def chunks(self, digest: Digest) -> Iterator[bytes]:
        return self.store.artifacts.chunks(digest)

    def module(self, digest: Digest) -> ArtifactRecord:
        return self.store.records.module(digest)

    def submit(self, submission: Submission, key: str | None) -> str:
        self._require(Role.SUBMIT)
        submission = self._with_text_as_files(submission)
        try:
            resolver = self._resolver(submission)
            if submission.workflow:
                job, files = workflow_job(submission.workflow, resolver)
                return self._queue(job, [*submission.files.values(), *files], key)
            job = resolver.job()
        except NotFoundError:
            raise MissingFilesError(
                "The store lacks files of this job. Upload them, and submit it again."
            ) from None
        tools = (digest for target in job.targets for digest in target.whole_toolchain.digests)
        is_named = submission.spec.name or submission.spec.program[0].name
        origin = submission.origin or ("" if is_named else job.programs[0].path)
        return self._queue(job, [*submission.files.values(), *tools], key, origin)

    def compare_jobs(self, wanted: JobComparison, key: str | None) -> str:
        """Queue a job that times two others against each other."""
        from ireefleet.service import changes

        self._require(Role.SUBMIT)
        job, files = changes.rematch(self.store, wanted, self.user.name)
        return self._queue_again(job, files, key)

    def resubmit(self, reference: str, wanted: Resubmission, key: str | None) -> str:
        """Queue a stored job again, as a new job of this user's."""
        self._require(Role.SUBMIT)
        job, files = self.store.jobs.definition(job_id := self.find(reference))
        resolver = self._resolver(Submission(spec=JobSpec(program=())))
        job = resubmitted(job, job_id, wanted, resolver)
        tools = (digest for target in job.targets for digest in target.whole_toolchain.digests)
        origin = "" if wanted.name else self.store.views.origin(job_id)
        return self._queue_again(job, [*files, *tools], key, origin)

    def diff(self, before: str, after: str, threshold: float, retimed: str | None = None) -> Diff:
        """`retimed` is a job that `compare_jobs` has made of the two, by default the latest."""
        from ireefleet_jobs.changes.diffing import diff_reports

        old, new = self.report(before), self.report(after)
        again = self.report(retimed) if retimed else self.last_rematch(old.job, new.job)
        if again is not None and again.labels.get(REMATCH_OF) != f"{old.job} {new.job}":
            raise RequestError(f"Job {again.job} did not time these two jobs. Leave it out.")
        return diff_reports(old, new, threshold, again)

    def last_rematch(self, before: str, after: str) -> Report | None:
        found = self.jobs(rematches_of(before, after).replace(state=JobState.SUCCEEDED))
        return self.report(found[0].id) if found else None

    def baseline(self, job_id: str, wanted: BaselineFilter) -> FoundBaseline | None:
        self.store.lines.remember(wanted)
        if found := self.store.lines.baseline(self.find(job_id), wanted):
            return FoundBaseline(**dict(self.summary(found[0])), doubt=found[1])
        return None

    def record_gate(self, job_id: str, record: GateRecord) -> None:
        self.store.jobs.record_gate(self._own_job(job_id).id, record)

    def gated_report(self, job_id: str) -> Report:
        """Give its report with the latest gate that its owner held it to, as its page shows it."""
        report = self.report(job_id)
        return report.replace(**dict(self.store.jobs.gate_of(report.job) or {}))

    def case_history(self, wanted: CaseFilter) -> list[CaseHistory]:
        from ireefleet.service import changes

        return changes.case_history(self.store, wanted, self.user.name)

    def pin(self, job_id: str, *, is_pinned: bool) -> None:
        self.store.jobs.pin(self._own_job(job_id).id, is_pinned=is_pinned)

    def hold_jobs(self, holder: str, hold: JobHold) -> None:
        """Any role may, since any may wait for a job and then fetch its files."""
        self.store.holds.renew(holder, self.user.name, hold.job)

    def release_jobs(self, holder: str) -> None:
        self.store.holds.release(holder, self.user.name)

    def explain(self, wanted: ExplainSettings, key: str | None) -> str:
        from ireefleet.service import explaining  # Here, to spare every other command its time.

        self._require(Role.SUBMIT)
        user = self.user
        workflow = explaining.explain_workflow(self.store, wanted, user.name, user.max_priority)
        results = [subject.result.id for subject in workflow.subjects]
        return self._queue(job_of("explain", workflow), workflow.files(), key, explains=results)

    def explanations(self, job_id: str) -> Explanations:
        from ireefleet.service import explaining

        return explaining.explanations_in(self.store, self.find(job_id))

    def explanation_folder(self, job_id: str, result_id: str) -> Iterator[bytes]:
        from ireefleet.service import explaining

        return explaining.explanation_folder(self.store, self.find(job_id), result_id)

    def cancel(self, job_id: str) -> None:
        self.store.jobs.cancel(self._own_job(job_id).id)

    def retry(self, job_id: str) -> None:
        self._require_priority((job := self._own_job(job_id)).priority)
        self.store.jobs.retry(job.id)

    def find(self, reference: str) -> str:
        return self.store.views.find(reference, self.user.name)

    def summary(self, reference: str) -> JobSummary:
        return self._explained(self.store.views.summary(self.find(reference)))

    def jobs(self, wanted: JobFilter) -> list[JobSummary]:
        return [
            self._explained(summary) for summary in self.store.views.latest(wanted, self.user.name)
        ]

    def progress(self, job_id: str) -> Progress:
        return self._explained(self.store.views.progress(self.find(job_id)))

    def report(self, job_id: str) -> Report:
        return self._explained(self.store.views.report(self.find(job_id)))

    def await_end(self, job_id: str, seconds: float) -> JobState:
        deadline = time.monotonic() + seconds
        while True:
            state, pause = self.store.views.poll(job_id)
            if state.is_finished or time.monotonic() >= deadline:
                return state
            time.sleep(pause)

    def logs(self, reference: str) -> list[AttemptLog]:
        records = self.store.records
        of_result = records.attempts_of_result(reference) if reference.isalnum() else None
        return records.attempts_of_job(self.find(reference)) if of_result is None else of_result

    def timeline(self, job_id: str) -> list[Span]:
        return self.store.records.timeline(self.find(job_id))

    def evidence(self, job_id: str) -> list[Evidence]:
        from ireefleet.service.evidence import evidence_of_job  # It loads numpy.

        return evidence_of_job(self.store, self.find(job_id))

    def job_record(self, job_id: str) -> JobRecord:
        job_id = self._own_job(job_id).id
        job, tasks = self.store.jobs.definition(job_id)[0], self.store.records.work_of_job(job_id)
        return JobRecord(build=own_build(), job=job.model_dump_json(), tasks=tasks)

    def reproducer(self, result_id: str) -> Iterator[bytes]:
        """A zip."""
        from ireefleet.reports.reproducer import Reproducer  # It loads numpy.

        records, artifacts = self.store.records, self.store.artifacts
        job_id, result = records.result(result_id)
        programs = self.store.jobs.definition(job_id)[0].programs
        limits = next(program.limits for program in programs if program.name == result.program)
        reproducer = Reproducer(
            result, records.work_behind(result_id), self.logs(result_id), limits
        )
        self.require_stored(reproducer.digests())
        return zipped(reproducer.members(artifacts.chunks, artifacts.open))

    def require_stored(self, digests: Iterable[Digest]) -> None:
        """Before a download begins, since it can only break off later."""
        if gone := self.store.artifacts.missing(digests):
            raise NotFoundError(f"`gc` has removed {min(gone)}, which it needs. Run its job again.")

    def history(self, wanted: CaseFilter) -> list[Series]:
        from ireefleet.service import changes

        return changes.time_history(self.store, wanted, self.user.name)

    def _own_job(self, reference: str) -> JobSummary:
        self._require(Role.SUBMIT)
        job = self.summary(reference)
        self._require_owner(f"Job {job.id}", job.submitter)
        return job

    def _resolver(self, submission: Submission) -> Resolver:
        return Resolver(
            submission,
            self.store.artifacts.opener(submission.files.values()),
            installed_toolchain().version,
            0 if self.is_embedded else _DEVICE_TIMEOUT_ON_A_SERVER,
            known_flags,
            self.toolchains,
            self.releases,
        )

    def _queue_again(
        self, job: Job, files: Iterable[Digest], key: str | None, origin: str = ""
    ) -> str:
        """A job that was made from stored ones, whose priority may be another user's."""
        if self.user.max_priority is not None:
            job = job.replace(priority=min(job.priority, self.user.max_priority))
        try:
            return self._queue(job, files, key, origin)
        except MissingFilesError:
            raise MissingFilesError(
                "`gc` or retention has removed files that this needs. Run the job again from its "
                "sources, and use `ireefleet pin` to keep a job whole."
            ) from None

    def _queue(
        self,
        job: Job,
        files: Iterable[Digest],
        key: str | None,
        origin: str = "",
        explains: Iterable[str] = (),
    ) -> str:
        if job.priority == 0:  # A cap below the default must not refuse jobs that ask for nothing.
            job = job.replace(priority=min(0, self.user.max_priority or 0))
        self._require_priority(job.highest_priority)
        return self.store.jobs.submit(
            job,
            files,
            self.user.name,
            key,
            via_server=not self.is_embedded,
            origin=origin,
            explains=explains,
        )

    def _with_text_as_files(self, submission: Submission) -> Submission:
        files, programs, texts = dict(submission.files), [], []
        for program in submission.spec.program:
            if is_mlir_text(program.source):
                staged = self.store.artifacts.stage([program.source.encode(errors="replace")])
                texts.append(staged)
                files[path := f"/{staged.digest}/module.mlir"] = staged.digest
                program = program.replace(source=path)
            programs.append(program)
        if texts:
            self.store.artifacts.commit(texts)
        return submission.replace(
            spec=submission.spec.replace(program=tuple(programs)), files=files
        )

    def _explained(self, job: W) -> W:
        """Say why a job waits, where the scheduler could not have written that itself."""
        if job.state.is_finished:
            return job.replace(waiting="")
        lease = self.store.leases.state()
        why = (lease.is_held and lease.pause) or lack_of_room(self.settings.home)
        if why:
            return job.replace(waiting=f"Work is paused. {why}")
        if not lease.is_held:
            return job.replace(waiting=NO_SCHEDULER if self.is_embedded else _SCHEDULER_STARTS)
        return job
