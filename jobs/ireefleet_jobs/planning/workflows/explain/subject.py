"""A failed result, with what the store knows of how it came about."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.protocol.records import TaskRecord
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.protocol.steps.compile import CompileRequest
from ireefleet_jobs.protocol.steps.importing import Imported, ImportRequest
from ireefleet_jobs.protocol.steps.outline import DiagnosticPlace
from ireefleet_jobs.protocol.steps.verify import VerifyRequest
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget, Model
from ireefleet_jobs.results.causes import cause_of
from ireefleet_jobs.results.explanation import Explanation
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.spec.frontends import FRONTENDS
from ireefleet_jobs.tensors.assertions import FAILED_ASSERTION

R = TypeVar("R", bound=Request)
_NOT_IREES_STEPS = {
    Step.INSTALL: "Its toolchain could not be installed",
    Step.REFERENCE: "The model's own framework failed on it",
    Step.BENCHMARK: "It verified, and failed only while it was timed",
}


class Subject(Value):
    result: Result
    others: int
    """How many more results have its cause."""
    job: Job
    """With one target, and one program, whose model is the form of it that can be cut."""
    task_ids: tuple[int, ...] = ()
    imported: Imported = Imported()
    compile: CompileRequest | None = None
    compile_failure: Failure | None = None
    verify: VerifyRequest | None = None
    is_pinned: bool = False
    """It compiled only with its sizes pinned."""
    obstacle: str = ""
    """Why it cannot be explained."""

    @staticmethod
    def of(result: Result, others: int, job: Job, work: dict[int, TaskRecord]) -> "Subject":
        program = next(each for each in job.programs if each.name == result.program)
        target, records = _target_of(result, job), list(work.values())
        request, imported = _deciding(ImportRequest, result, records)
        compiling, compiled = _deciding(CompileRequest, result, records)
        subject = Subject(
            result=result,
            others=others,
            job=job.replace(programs=(), targets=(target,), cache=True, bundling=None),
            task_ids=tuple(work),
            imported=imported or Imported(),
            compile=compiling,
            compile_failure=compiled.failure if compiled else None,
            verify=next((w.request for w in records if isinstance(w.request, VerifyRequest)), None),
            is_pinned=bool(request and request.pins),
        )
        model = subject._model_to_cut(request.model if request else program.model)
        program = program.replace(model=model or program.model, cases=(), settings={})
        return subject.replace(
            job=subject.job.replace(programs=(program,)), obstacle=subject._obstacle(model)
        )

    @property
    def program(self) -> JobProgram:
        return self.job.programs[0]

    @property
    def target(self) -> JobTarget:
        return self.job.targets[0]

    @property
    def has_wrong_numbers(self) -> bool:
        return self.result.outcome in (Outcome.MISMATCH, Outcome.DISAGREED)

    @property
    def flags(self) -> tuple[str, ...]:
        if self.compile:
            return self.compile.flags
        return self.program.compile_target_for(self.target).compiler_flags(None)

    @property
    def call_index(self) -> int:
        """Of the first call that was wrong."""
        named = re.search(r"^call (\d+) \(", self.result.message, re.MULTILINE)
        return int(named[1]) - 1 if named else 0

    @property
    def call(self) -> BoundCall | None:
        return self.verify.execution.calls[self.call_index] if self.verify else None

    @property
    def function(self) -> str:
        """As the compiler's input calls it. Empty if the failure came before any was called."""
        return self.verify.execution.built[self.call_index].name if self.verify else ""

    @property
    def diagnostic(self) -> DiagnosticPlace | None:
        place = rf"{re.escape(self.imported.name)}:(\d{{1,9}}):\d+: error"
        if self.imported.digest and (named := re.search(place, self.result.message)):
            return DiagnosticPlace(source=self.imported.digest, line=int(named[1]))
        return None

    def failed_like(self, step: Step, failure: Failure | None) -> bool:
        """Only such a candidate counts, or a search would slide from one fault to another."""
        result = self.result
        if not failure or (step, failure.outcome) != (result.step, result.outcome):
            return False
        if result.outcome in (Outcome.TIMEOUT, Outcome.OUT_OF_MEMORY):
            return True
        crashed_in = self.compile_failure.compiler_pass if self.compile_failure else ""
        is_in_that_pass = bool(crashed_in) and failure.compiler_pass == crashed_in
        return is_in_that_pass or (failure.cause or cause_of(failure.message)) == result.cause

    def files(self) -> set[Digest]:
        requests = (each for each in (self.compile, self.verify) if each)
        return {
            *self.program.model.files.values(),
            *self.target.whole_toolchain.digests,
            *(output.artifact for output in self.result.outputs),
            *(digest for each in requests for digest in each.inputs()),
        }

    def first_explanation(self) -> Explanation:
        result = self.result
        return Explanation(
            result=result.id,
            program=result.program,
            case=result.case,
            target=result.target,
            kind=result.outcome,
            label=result.label,
            cause=result.cause or "",
            others=self.others,
            flags=list(self.flags),
            tasks=[] if self.obstacle else list(self.task_ids),
        )

    def _model_to_cut(self, source: Model) -> Model | None:
        """The source, where its frontend can cut it, and else the MLIR that was made of it."""
        frontend, imported = FRONTENDS[source.frontend], self.imported
        if frontend.engine:
            return imported.saved or source
        if not imported.digest or frontend.name == "vmfb":
            return None
        return Model(frontend="mlir", name=imported.name, files={imported.name: imported.digest})

    def _obstacle(self, model: Model | None) -> str:
        step, said = Step(self.result.step), self.result.message.partition("\n")[0]
        if what := _NOT_IREES_STEPS.get(step):
            return f"{what}, so no operation can be blamed. {said}"
        if not self.task_ids or (step is Step.VERIFY and not self.verify):
            return f"It was refused before it ran, so no operation can be blamed. {said}"
        if self.result.cause == FAILED_ASSERTION:
            return f"It checks itself and returns nothing, so there is no value to trace. {said}"
        if model:
            return ""
        if step is Step.IMPORT:
            return f"It could not be imported, so there is no MLIR to search. {said}"
        return "A compiled module cannot be taken apart. Run its source, and explain that."


def _target_of(result: Result, job: Job) -> JobTarget:
    """A result's variant is its sweep's, and after a `+` the shapes that it was pinned to."""
    named = [each for each in job.targets if each.name == result.target]
    fitting = [each for each in named if (result.variant or "").startswith(each.variant or "")]
    return max(fitting or named, key=lambda each: len(each.variant or ""))


def _deciding(
    kind: type[R], result: Result, work: Sequence[TaskRecord]
) -> tuple[R, Any] | tuple[None, None]:
    """The request and the answer of the route whose outcome the result has."""
    found = [(each.request, each.answer) for each in work if isinstance(each.request, kind)]
    worked = [each for each in found if not each[1].failure]
    if not found:
        return None, None
    return found[0] if result.step in (Step.IMPORT, Step.COMPILE) or not worked else worked[-1]
