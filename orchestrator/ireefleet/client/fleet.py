"""The Python interface: a fleet, embedded or remote."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ireefleet.base.saving import replacing, replacing_archive, save_archive
from ireefleet.client.administration import FleetAdministration
from ireefleet.client.bisection import follow_bisection
from ireefleet.client.compiled import CompiledModule
from ireefleet.client.compiling import compile_module
from ireefleet.client.explanations import with_folders
from ireefleet.client.handle import JobHandle
from ireefleet.client.holding import holding
from ireefleet.submission.ci_labels import ci_labels
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import Adjust, PreparedSubmission, Source
from ireefleet_jobs.base.errors import MissingFilesError, RequestError, at
from ireefleet_jobs.changes.history import CaseHistory, Series
from ireefleet_jobs.iree.toolchains import RegisteredToolchain, Toolchain
from ireefleet_jobs.results.administration import CaseFilter, JobFilter
from ireefleet_jobs.results.bisection import Bisection, Trial
from ireefleet_jobs.results.changes import Diff, FailOn
from ireefleet_jobs.results.explanation import ExplainSettings, Explanations
from ireefleet_jobs.results.report import ArtifactRecord, AttemptLog, JobSummary, Report
from ireefleet_jobs.spec.job_spec import Benchmark, Target
from ireefleet_jobs.spec.labels import label_words
from ireefleet_jobs.spec.requests import JobComparison, Resubmission, WorkflowRequest

if TYPE_CHECKING:
    from ireefleet.client.diffs import Baseline, Side

_WORTH_A_CHECK = 16 << 20
"""Bytes. A job is checked here first, not only by the fleet, if so much would go up in vain."""


class Fleet(FleetAdministration):
    """With a server's address, or `IREEFLEET_SERVER`, that server; else a fleet on this machine.

    Leaving the block of an embedded fleet cancels the unfinished jobs that it submitted. Leaving
    that of a remote one only disconnects.
    """

    def submit(
        self,
        *sources: Source,
        configs: Sequence[str | os.PathLike[str]] = (),
        select: str | None = None,
        adjust: Adjust | None = None,
        key: str | None = None,
        detach: bool = False,
    ) -> JobHandle:
        """Queue job files, models, folders or `JobSpec`s as one job.

        `configs` are a suite's, and replace the targets. `select` picks cases, as `-k` does.
        `adjust` may change each source's spec. Submitting twice with one `key` makes one job,
        and submitting another job with that key raises `ConflictError`.
        With `detach`, an embedded fleet only queues the job, and leaves it queued when it closes.
        Inside GitHub Actions or GitLab CI, the job gets the labels that it lacks from there.
        """
        job_id = self._submit(sources, configs, select, adjust, key, ci_labels(os.environ))
        if not detach:
            self._transport.keep_running(job_id)
        return JobHandle(self, job_id)

    def holding(self, job: JobHandle | None = None) -> AbstractContextManager[None]:
        """Give a block in which `gc` and retention spare this job, and all that you submit.

        Wait for a job and read its outputs within one, if `gc` may run meanwhile.
        """
        self._require_open()
        return holding(self._transport, job.id if job else None)

    def resubmit(
        self,
        job: str,
        *,
        toolchain: str | None = None,
        targets: Sequence[str] = (),
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        detach: bool = False,
    ) -> JobHandle:
        """Queue a stored job again, as a new one. It needs none of the original files.

        Each of `targets` is the name of one of its own, or else DEVICE[:ARCH].
        """
        self._require_open()
        stated = {"toolchain": toolchain, "targets": targets, "name": name, "labels": labels or {}}
        job_id = self._transport.resubmit(self.job(job).id, Resubmission.of(stated), None)
        if not detach:
            self._transport.keep_running(job_id)
        return JobHandle(self, job_id)

    def diff(
        self,
        before: "Side",
        after: "Side",
        *,
        retime: bool = False,
        threshold: float | str | None = None,
        budget: float | str | None = None,
    ) -> Diff:
        """What changed between two jobs. Each is an id or a name, a handle, a report or its file.

        With `retime`, the cases whose times are in doubt are timed again in turns, each until it
        has a verdict or has used up the `budget`.
        """
        from ireefleet.client.diffs import Differ

        differ = Differ(lambda: self, retime=retime, threshold=threshold, budget=budget)
        return differ.diff(before, after)

    def gate(
        self,
        job: "Side",
        baseline: "Baseline",
        *,
        fail_on: FailOn = "worse",
        retime: bool = False,
        threshold: float | str | None = None,
    ) -> Report:
        """The job's report with its `changes`, and an exit status that only those decide.

        `baseline` is what `diff` takes, or labels, such as `"branch=main"` or a dictionary.
        """
        from ireefleet.client.diffs import Differ, record_gate

        differ = Differ(lambda: self, retime=retime, threshold=threshold)
        report = differ.gate(differ.report_of(job), differ.look_up(baseline), fail_on)
        record_gate(self, report)
        return report

    def compile(
        self, model: Any, target: Target | str = "cpu", *, inputs: Any = None, **program: Any
    ) -> CompiledModule:
        """Compile a model on the fleet, and give a module to call in this process.

        `model` is any source of a `Program`, and `program` has that class's other keys. `inputs`
        are examples, for a model that must be traced. A failure raises `JobFailedError`.
        """
        with self.holding():
            return compile_module(self, model, target, inputs, program)

    def bundle(
        self,
        path: str | os.PathLike[str],
        *sources: Source,
        configs: Sequence[str | os.PathLike[str]] = (),
        select: str | None = None,
        adjust: Adjust | None = None,
        pythons: Sequence[str] = (),
        only_compiled: bool = False,
        wait: Callable[[JobHandle], Report] = JobHandle.wait,
    ) -> Report:
        """Write one file that runs a job on a machine which has only Python and a driver.

        The fleet compiles the job and gets its references first, and this gives the report of
        that. `pythons` are the versions to run on, by default all. With `only_compiled`, the
        bundle skips what did not compile, and does not report it as failed. `wait` is how to
        wait for the fleet. The other options are those of `submit`.
        """
        from ireefleet.bundle import making, packages

        versions = sorted({*map(packages.python_version, pythons or packages.PYTHONS)})
        with replacing_archive(Path(path)) as file, self.holding():
            job_id = self._submit(sources, configs, select, adjust, for_bundle=True)
            self._transport.keep_running(job_id)
            report = wait(JobHandle(self, job_id))
            making.write_job_bundle(
                file, report, self._transport, versions, only_compiled=only_compiled
            )
        return report

    def compare(self, before: str, after: str, settings: Benchmark | None = None) -> JobHandle:
        """Queue a job that times two others in turns. Its results have a `comparison`."""
        self._require_open()
        wanted = JobComparison(before=before, after=after, benchmark=settings or Benchmark())
        self._transport.keep_running(job_id := self._transport.compare_jobs(wanted, None))
        return JobHandle(self, job_id)

    def bisect(
        self,
        *sources: Source,
        good: str,
        bad: str,
        between: Sequence[str] | None = None,
        on_trial: Callable[[Trial], None] | None = None,
        **options: Any,
    ) -> Bisection:
        """Find the first bad toolchain, among the releases or else those `between`.

        The options are those of `submit`. With benchmarks, a slowdown is bad too.
        """
        job = self.submit_bisection(*sources, good=good, bad=bad, between=between, **options)
        return follow_bisection(job, on_trial)

    def submit_bisection(
        self,
        *sources: Source,
        good: str,
        bad: str,
        between: Sequence[str] | None = None,
        configs: Sequence[str | os.PathLike[str]] = (),
        select: str | None = None,
        adjust: Adjust | None = None,
        key: str | None = None,
        detach: bool = False,
    ) -> JobHandle:
        """Queue what `bisect` waits for. The job's report has the answer as its `conclusion`."""
        settings = {"good": good, "bad": bad, "between": between and list(between)}
        workflow = WorkflowRequest(kind="bisect", settings=settings)
        job_id = self._submit(sources, configs, select, adjust, key, workflow=workflow)
        if not detach:
            self._transport.keep_running(job_id)
        return JobHandle(self, job_id)

    def explain(
        self,
        reference: str,
        text: str = "",
        *,
        out: str | os.PathLike[str] | None = None,
        budget: float | str = "5m",
    ) -> Explanations:
        """Find the operations at fault in a result, or in one result for each cause of a job.

        `text` picks results by name. With `out`, each gets a folder below it.
        """
        with self.holding():
            job = self.submit_explanation(reference, text, budget=budget)
            job.wait()
            return self.explanations(job.id, out=out)

    def submit_explanation(
        self, reference: str, text: str = "", *, budget: float | str = "5m"
    ) -> JobHandle:
        """Queue what `explain` waits for."""
        self._require_open()
        wanted = ExplainSettings.of({"reference": reference, "text": text, "budget": budget})
        self._transport.keep_running(job_id := self._transport.explain(wanted, None))
        return JobHandle(self, job_id)

    def explanations(self, job: str, *, out: str | os.PathLike[str] | None = None) -> Explanations:
        """What the job of an explanation has found, so far or in the end."""
        found = self._transport.explanations(self.job(job).id)
        return found if out is None else with_folders(self._transport, found, Path(out))

    def history(
        self, name: str, target: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> list[Series]:
        """The times of a program, or of PROGRAM/CASE, in each line and on each device."""
        stated = {"name": name, "target": target, "label": label_words(labels or {})}
        return self._transport.history(CaseFilter.of(stated))

    def case_history(
        self, name: str, target: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> list[CaseHistory]:
        """The verdicts on a program, or on PROGRAM/CASE, in each job that has these labels."""
        stated = {"name": name, "target": target, "label": label_words(labels or {})}
        return self._transport.case_history(CaseFilter.of(stated))

    def releases(self) -> list[str]:
        """The versions of IREE that nodes can install, oldest first."""
        return self._transport.releases()

    def toolchains(self) -> list[RegisteredToolchain]:
        """The toolchains that users have registered."""
        return self._transport.toolchains()

    def add_toolchain(self, name: str, *wheels: str | os.PathLike[str]) -> None:
        """Register a toolchain for targets to name: a compiler's wheel and its runtime's, or a
        folder that IREE was built or installed in, with further ones for other machines."""
        from ireefleet.submission.builds import build_files

        paths = [Path(each).expanduser() for each in wheels]
        if absent := [path for path in paths if not path.exists()]:
            raise RequestError(f"{absent[0]} does not exist. Name a build folder, or wheels.")
        is_build = any(map(Path.is_dir, paths))
        if is_build and (others := [path for path in paths if not path.is_dir()]):
            raise RequestError(f"{others[0]} is no folder. Give either folders or wheels.")
        files = build_files(paths) if is_build else {path.name: path for path in paths}
        packer = FilePacker(Path())
        with at("wheels"):
            digests = {each: packer.files[packer.add(str(path))] for each, path in files.items()}
        self._transport.upload(
            {d: Path(packer.paths[d]) for d in self._transport.missing(packer.paths)}
        )
        self._transport.add_toolchain(
            Toolchain(name=name, build=digests)
            if is_build
            else Toolchain(name=name, wheels=digests)
        )

    def remove_toolchain(self, name: str) -> None:
        """Forget a registered toolchain. Jobs that have it keep it."""
        self._transport.remove_toolchain(name)

    def job(self, reference: str) -> JobHandle:
        """A job by its id or the start of it, or the latest with this name, your own first."""
        return JobHandle(self, self._transport.summary(reference).id)

    def jobs(
        self,
        limit: int = 20,
        *,
        state: str | None = None,
        name: str | None = None,
        submitter: str | None = None,
        before: str | None = None,
        labels: Mapping[str, str] | None = None,
        since: float | str | None = None,
        older_than: float | str | None = None,
    ) -> list[JobSummary]:
        """The latest jobs, newest first. For the next page, pass the last one's id as `before`.

        `since` and `older_than` are ages, such as `"7d"`.
        """
        stated = {
            "limit": limit,
            "state": state,
            "name": name,
            "submitter": submitter,
            "before": before,
            "label": label_words(labels or {}),
            "since": since,
            "older_than": older_than,
        }
        return self._transport.jobs(JobFilter.of(stated))

    def logs(self, reference: str) -> list[AttemptLog]:
        """Every attempt behind a result, or all those of a job."""
        return self._transport.logs(reference)

    def reproduce(self, result_id: str, path: str | os.PathLike[str]) -> None:
        """Write a folder, or a `.zip`, whose `repro.sh` repeats a result with stock IREE tools."""
        save_archive(self._transport.reproducer(result_id), Path(path))

    def artifact(self, digest: str) -> ArtifactRecord:
        """A compiled module's source, command, toolchain and signatures."""
        return self._transport.module(digest)

    def download(self, digest: str, path: str | os.PathLike[str]) -> None:
        """Write an artifact to a file, which appears only once it is whole."""
        with replacing(Path(path)) as file:
            file.writelines(self._transport.chunks(digest))

    def _submit(
        self,
        sources: Sequence[Source],
        configs: Sequence[str | os.PathLike[str]],
        select: str | None,
        adjust: Adjust | None,
        key: str | None = None,
        default_labels: Mapping[str, str] | None = None,
        **purpose: object,
    ) -> str:
        """`purpose` has further fields of the `Submission`."""
        self._require_open()
        with tempfile.TemporaryDirectory(prefix="ireefleet-") as scratch:
            prepared = PreparedSubmission(
                sources, FilePacker(Path(scratch)), adjust, configs, select
            )
            spec = prepared.submission.spec
            spec = (
                spec.replace(labels={**labels})
                if (labels := {**(default_labels or {}), **spec.labels})
                else spec
            )
            prepared.submission = prepared.submission.replace(spec=spec, **purpose)
            try:
                return self._send(prepared, key)
            except MissingFilesError:  # `gc` took one between the question and the submission.
                return self._send(prepared, key)

    def _send(self, prepared: PreparedSubmission, key: str | None) -> str:
        paths, with_flags = prepared.packer.paths, self._transport.is_embedded
        missing = {digest: Path(paths[digest]) for digest in self._transport.missing(paths)}
        if sum(path.stat().st_size for path in missing.values()) > _WORTH_A_CHECK:
            prepared.check(with_flags=with_flags)
        self._transport.upload(missing)
        with prepared.placing_problems(with_flags=with_flags):
            return self._transport.submit(prepared.submission, key)
