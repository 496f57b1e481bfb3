"""Results in the making: what a flow has learned on its way to one, and what was expected."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import FINE, NO_VERDICT, Outcome, Step, is_failure
from ireefleet_jobs.base.value import digest_of
from ireefleet_jobs.devices.inventory import CodeTarget, Needs, Site
from ireefleet_jobs.planning.cases import cases_of, with_names
from ireefleet_jobs.planning.flow import Flow, ForkCases, Verdict
from ireefleet_jobs.planning.matching import sites_for
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import Files, Job, JobCase, JobProgram, JobTarget
from ireefleet_jobs.results.causes import cause_of
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.tensors.signatures import Function

_NOT_TESTED = {"cases", "xfail", "skip", "targets", "settings", "path", "origin"}
_UPDATE = "Take it off the list, or run with --update-expected."


@dataclass(frozen=True)
class PendingResult:
    """Immutable, so that flows which fork from one can each add to it."""

    indices: tuple[int, int]
    program: JobProgram
    target: JobTarget
    basis: str
    """A digest of the program and the target, without what is merely expected of them."""
    case: JobCase | None = None
    case_index: int = 0
    case_key: str = ""
    """Its name, unless it and the one it is compared with are only cases: those always pair."""
    site: str = ""
    """Tells apart the results of one case when a target is spread over devices."""
    moves: int = 0
    """How often the case was built anew, because the devices that it was built for had gone."""
    fallback: int = 0
    """Which of its frontend's fallback routes built its module, from 1. The stock route is 0."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    task_ids: tuple[int, ...] = ()

    @staticmethod
    def of(indices: tuple[int, int], program: JobProgram, target: JobTarget) -> "PendingResult":
        tested = program.model_dump_json(exclude=_NOT_TESTED)
        basis = digest_of((tested + target.model_dump_json()).encode())
        return PendingResult(
            indices, program, target, basis, warnings=(*target.warnings, *program.warnings)
        )

    def but(self, **changes: Any) -> "PendingResult":
        """As `dataclasses.replace`, which is several times slower."""
        (copy := object.__new__(PendingResult)).__dict__.update(self.__dict__, **changes)
        return copy

    @property
    def position(self) -> str:
        """Sorts in the job's order, and is the same whichever scheduler reaches the result."""
        program, target = self.indices
        return f"{program:07}.{target:04}.{self.case_index:07}|{self.site}"

    @property
    def label(self) -> str:
        case = f"/{self.case.name}" if self.case else ""
        return f"{self.program.name}{case} on {self.column}"

    @property
    def column(self) -> str:
        return self.target.name + (f" [{self.target.variant}]" if self.target.variant else "")

    def noting(self, *warnings: str, **fields: Any) -> "PendingResult":
        return self.but(fields={**self.fields, **fields}, warnings=self.warnings + warnings)

    def based_on(self, more: str) -> "PendingResult":
        """Add to what is tested, so that a verdict which changes with it is not called flaky."""
        return self.but(basis=digest_of(f"{self.basis}\n{more}".encode()))

    def keeping(self, files: Files) -> "PendingResult":
        return self.noting(files={**self.fields.get("files", {}), **files}) if files else self

    def after(self, done: FinishedTask[Answer]) -> "PendingResult":
        noted = self.noting(*done.answer.warnings, node=done.node, device_id=done.device_id)
        if done.answer.is_flaky:
            noted = noted.noting(is_flaky=True)
        if done.answer.read_outside:  # What the code gave stands for what it read.
            noted = noted.based_on(done.answer.model_dump_json())
        if done.answer.is_emulated:
            noted = noted.noting(emulated=True)
        return noted.keeping(done.answer.files).but(task_ids=(*self.task_ids, done.task_id))

    def per_result(self, job: Job, functions: Sequence[Function]) -> Iterator["PendingResult"]:
        """One for each case, or this one alone if it has its case or none is to run."""
        if not (cases := self._cases_to_come(job, functions)):
            yield self
            return
        root = self.program.against or self.program.name
        goes_by_name = len(cases) > 1 or root in job.with_several_cases
        for index, case in enumerate(with_names(cases, functions)):
            yield self.but(case=case, case_index=index, case_key=case.name if goes_by_name else "")

    def fork_per_result(
        self,
        job: Job,
        functions: Sequence[Function],
        flow_of: Callable[["PendingResult"], Flow[None]],
        needs: Needs | None = None,
    ) -> ForkCases:
        count = len(self._cases_to_come(job, functions)) or 1
        return ForkCases(map(flow_of, self.per_result(job, functions)), count, needs)

    def _cases_to_come(self, job: Job, functions: Sequence[Function]) -> Collection[JobCase]:
        runs = self.target.run and not job.import_only and self.case is None
        return cases_of(self.program, functions) if runs else ()

    @property
    def listed_failure(self) -> Step | None:
        return (self.program.xfail | (self.case.xfail if self.case else {})).get(self.target.name)

    def failed(self, step: Step, failure: Failure) -> Verdict:
        blamed = self
        if failure.code is not Fault.CANCELLED:
            blamed = self.noting(code=failure.code.value, owner=failure.policy.owner)
        return blamed.verdict(step, failure.outcome, failure.message, failure)

    def verdict(
        self, step: Step, outcome: Outcome, message: str = "", failure: Failure | None = None
    ) -> Verdict:
        cause = failure.cause if failure else ""
        cause = cause or (cause_of(message) if is_failure(outcome) else "")
        listed = None if outcome is Outcome.SKIPPED else self.listed_failure
        as_expected = outcome in FINE
        if listed is Step.COMPILE and step is Step.IMPORT and self.target.stock:
            listed = step  # To the stock tools, a source that cannot be read fails to compile.
        if listed is step and failure:
            as_expected = failure.policy.satisfies_xfail
        elif listed and outcome not in NO_VERDICT and step.reaches(listed):
            as_expected = False
            stale = f"It is listed as failing at {listed}, but did not. {_UPDATE}"
            message = f"{message}\n{stale}" if is_failure(outcome) else stale
        usual = {"arch": self.target.arch, "toolchain": self.target.toolchain}
        if self.target.wheels or self.target.build:
            usual["build"] = self.target.whole_toolchain.content_id
        usual["origin"] = self.program.origin or None
        variant = "+".join(filter(None, (self.target.variant, self.fields.get("variant"))))
        result = Result(
            program=self.program.name,
            case=self.case.name if self.case else None,
            target=self.target.name,
            outcome=outcome.value,
            step=step.value,
            as_expected=as_expected,
            listed=listed,
            message=message,
            cause=cause or None,
            warnings=list(dict.fromkeys(self.warnings)),
            **{**usual, **self.fields, "variant": variant or None},
        )
        threshold = self.case.benchmark.threshold if self.case and self.case.benchmark else 0
        return Verdict(
            self.position,
            result.replace(fingerprint=self._fingerprint(result)),
            self.task_ids,
            self.site,
            self.case_key,
            threshold,
            self.program.model.main_digest,
            self.fallback,
        )

    def _fingerprint(self, result: Result) -> str:
        parts = (
            self.basis,
            self.case.model_dump_json(exclude={"xfail"}) if self.case else "",
            result.arch or "",
        )
        return digest_of("\n".join(parts).encode())[-12:]


def closing_verdicts(
    job: Job, failure: Failure, functions: Mapping[int, Sequence[Function]] | None = None
) -> Iterator[Verdict]:
    """A verdict for each result that is known without running anything, to end a job early.

    `functions` are those that have been found, by the index of their program.
    """
    for indices, program, target in job.pairs():
        own = job.for_program(program)
        step = Step.IMPORT if own.import_only else Step.VERIFY if target.run else Step.COMPILE
        known = (functions or {}).get(indices[0], ())
        for pending in PendingResult.of(indices, program, target).per_result(own, known):
            yield pending.failed(step, failure)


def closing_verdicts_elsewhere(
    job: Job, decided: Mapping[str, Result], found: Sequence[Site], failure: Failure
) -> Iterator[Verdict]:
    """For a case that is spread over devices and has results on some: those on the others.

    `decided` are the job's results by position, and `found` the sites that it has spread over.
    """
    spread = {
        position.partition("|")[0]: decided[position]
        for position in decided
        if not position.endswith("|")
    }
    for case, result in spread.items():
        program_index, target_index, case_index = map(int, case.split("."))
        program, target = job.programs[program_index], job.targets[target_index]
        pending = PendingResult.of((program_index, target_index), program, target).but(
            case_index=case_index
        )
        for there in _on_each_site(pending, found):
            if there.position not in decided:
                verdict = there.failed(Step.VERIFY, failure)
                yield replace(verdict, result=verdict.result.replace(case=result.case))


def _on_each_site(pending: PendingResult, found: Sequence[Site]) -> Iterator[PendingResult]:
    target, compile_target = pending.target, pending.program.compile_target_for(pending.target)
    needs = Needs(
        code=CodeTarget(kind=compile_target.backend.kind, arch=compile_target.arch or ""),
        on=tuple(target.on.items()),
        may_emulate=target.emulate,
    )
    for site in found:
        if not (device := site.device) or not sites_for(
            needs.replace(device_id=device.id), [site.node]
        ):
            continue
        if target.spread == "each-device":
            yield pending.but(site=device.id).noting(device_id=device.id)
        else:
            yield pending.but(site=compile_target.backend.family(device))
