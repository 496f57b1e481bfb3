"""What one user may do with a store. A server and an embedded fleet both go through this."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from ireefleet.base.settings import Settings
from ireefleet.reports.files import zipped
from ireefleet.store import Store, garbage
from ireefleet.store.tokens import new_secret
from ireefleet_jobs.base.errors import (
    ForbiddenError,
    MissingFilesError,
    NotFoundError,
    RequestError,
    suggest,
)
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices.health import DeviceAction, DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.planning.workflows import job_of, workflow_job
from ireefleet_jobs.protocol.records import JobRecord
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.resolve.resolver import Resolver
from ireefleet_jobs.results.administration import Collected, JobFilter, Retention, Role, User
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import (
    NO_SCHEDULER,
    ArtifactRecord,
    AttemptLog,
    JobState,
    JobSummary,
    Progress,
    Report,
    Span,
)
from ireefleet_jobs.spec.frontends import is_mlir_text
from ireefleet_jobs.spec.job_spec import JobComparison, Submission
from ireefleet_jobs.timing.comparison_jobs import compare_jobs
from ireefleet_jobs.timing.history import Series
from ireefleet_workers.attempts.blobs import lack_of_room
from ireefleet_workers.base.software import installed_toolchain, known_flags, own_build

W = TypeVar("W", JobSummary, Progress, Report)

_DEVICE_TIMEOUT_ON_A_SERVER = 600.0
_SCHEDULER_STARTS = "No scheduler is running. The server is starting one."


@dataclass
class FleetService:
    store: Store
    settings: Settings
    user: User
    is_embedded: bool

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
        device_timeout = 0 if self.is_embedded else _DEVICE_TIMEOUT_ON_A_SERVER
        toolchain = installed_toolchain().version
        try:
            resolver = Resolver(
                submission,
                self.store.artifacts.opener(submission.files.values()),
                toolchain,
                device_timeout,
                known_flags,
                self.toolchains,
                self.releases,
            )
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
        self._require(Role.SUBMIT)
        ids = [self.find(each) for each in (wanted.before, wanted.after)]
        (before, files), (after, more) = map(self.store.jobs.definition, ids)
        settings = wanted.benchmark.model_dump(exclude_unset=True)
        job = compare_jobs(before, after, ids[0][:6], settings)
        if self.user.max_priority is not None:  # It has the later job's, which may be another's.
            job = job.replace(priority=min(job.priority, self.user.max_priority))
        return self._queue(job, [*files, *more], key)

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

    def nodes(self) -> list[Node]:
        return self.store.devices.live_nodes()

    def devices(self) -> list[DeviceStatus]:
        return self.store.devices.statuses(self.nodes())

    def tend_devices(self, action: DeviceAction, references: Sequence[str]) -> list[str]:
        """Gives the devices' ids. A check with none named is of all that are up."""
        self._require(Role.ADMIN)
        up, devices = [each.id for each in self.devices() if each.is_up], self.store.devices
        ids = devices.find(references) if references or action != "check" else up
        acts = {"drain": devices.drain, "restore": devices.restore, "check": devices.request_check}
        acts[action](ids, self.user.name)
        return ids

    def history(self, name: str, target: str | None) -> list[Series]:
        if found := self.store.history.series(name, target, self.user.name):
            return found
        programs = self.store.history.programs()
        advice = suggest(name, programs) if programs and name not in programs else ""
        raise NotFoundError(
            f"Nothing like {name!r} was timed. {advice or 'Run it with --benchmark.'}"
        )

    def toolchains(self) -> list[RegisteredToolchain]:
        return self.store.toolchains.all()

    def releases(self) -> list[str]:
        from ireefleet_workers.attempts.toolchains import published_releases

        return published_releases()

    def add_toolchain(self, toolchain: Toolchain) -> None:
        from ireefleet.submission.wheels import check_toolchain

        self._own_toolchain(toolchain.name)
        if toolchain.build:  # Its programs run on boards too, where nothing confines them.
            self._require(Role.ADMIN)
        check_toolchain(toolchain, self.store.artifacts.open)
        added = RegisteredToolchain(
            **dict(toolchain), added_by=self.user.name, added_at=datetime.now(UTC)
        )
        self.store.toolchains.put(added)

    def remove_toolchain(self, name: str) -> None:
        if not self._own_toolchain(name):
            raise NotFoundError(f"There is no toolchain {name!r}. See `ireefleet toolchain list`.")
        self.store.toolchains.remove(name)

    def collect_garbage(self, retention: Retention) -> Collected:
        self._require(Role.ADMIN)
        if retention == Retention(dry_run=retention.dry_run):
            raise RequestError(
                "Say what to remove: --older-than 30d, --max-size 50GiB, --logs-older-than 90d, "
                "or several of them."
            )
        tally, removed = garbage.collect(self.store, retention)
        for digest in removed:  # The copies that this machine keeps as a node.
            (self.settings.node_folder / "blobs" / digest.removeprefix("sha256:")).unlink(
                missing_ok=True
            )
        return tally

    def create_token(self, user: User) -> str:
        self._require(Role.ADMIN)
        self.store.tokens.add(user, secret := new_secret())
        return secret

    def revoke_token(self, name: str) -> None:
        self._require(Role.ADMIN)
        self.store.tokens.revoke(name)

    def users(self) -> list[User]:
        self._require(Role.ADMIN)
        return self.store.tokens.users()

    def _require(self, role: Role) -> None:
        if not self.user.role.covers(role):
            raise ForbiddenError(
                f"That needs the role {role}, and this token has {self.user.role}. Ask an admin."
            )

    def _require_owner(self, what: str, owner: str) -> None:
        if owner != self.user.name and self.user.role is not Role.ADMIN:
            raise ForbiddenError(f"{what} belongs to {owner}. Ask them, or an admin.")

    def _require_priority(self, priority: int) -> None:
        if (cap := self.user.max_priority) is not None and priority > cap:
            raise ForbiddenError(
                f"The job, or a program in it, has priority {priority:,}, and this token may ask "
                f"for {cap:,} at most. Lower all of it with --priority, or ask an admin."
            )

    def _own_job(self, reference: str) -> JobSummary:
        self._require(Role.SUBMIT)
        job = self.summary(reference)
        self._require_owner(f"Job {job.id}", job.submitter)
        return job

    def _own_toolchain(self, name: str) -> bool:
        """Whether it exists."""
        self._require(Role.SUBMIT)
        if found := next((each for each in self.toolchains() if each.name == name), None):
            self._require_owner(f"Toolchain {name}", found.added_by)
        return bool(found)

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
