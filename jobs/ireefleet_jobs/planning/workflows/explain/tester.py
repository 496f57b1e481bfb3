"""Build and run programs for a search, with the usual steps, limits and cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import CodeTarget, Needs
from ireefleet_jobs.iree.flags import type_conversions
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.planning.building import compiler_memory
from ireefleet_jobs.planning.cases import bind_case
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.protocol.calls import BoundCall, Execution
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.protocol.steps.compile import Compiled, CompileRequest
from ireefleet_jobs.protocol.steps.importing import Imported, ImportRequest
from ireefleet_jobs.protocol.steps.measure import MeasureRequest
from ireefleet_jobs.protocol.steps.reference import ReferenceRequest
from ireefleet_jobs.protocol.steps.verify import Verified, VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec
from ireefleet_jobs.resolve.job import JobCall, JobCase, JobLimits, Model
from ireefleet_jobs.results.report import Output
from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.deviation import Deviation
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import StoredTensor, Tensor
from ireefleet_jobs.tensors.types import TensorType


@dataclass(frozen=True)
class Setup:
    """How a program is compiled, and where it runs."""

    flags: tuple[str, ...]
    kind: str
    limits: JobLimits
    device_id: str = ""
    """Empty for any of its kind."""
    driver: str | None = None


@dataclass(frozen=True)
class Run:
    """How far a program came."""

    step: Step
    failure: Failure | None
    task_ids: tuple[int, ...] = ()
    imported: Imported | None = None
    verify: VerifyRequest | None = None
    outputs: tuple[StoredTensor, ...] = ()
    needs: Needs | None = None


def stored(outputs: Sequence[Output]) -> tuple[StoredTensor, ...]:
    return tuple(StoredTensor(type=TensorType.parse(o.type), digest=o.artifact) for o in outputs)


class Tester:
    def __init__(self, subject: Subject, pair: ProgramOnTarget, compiles: set[str]) -> None:
        """It adds each compile that it asks for to `compiles`."""
        self.subject, self.pair, self._compiles = subject, pair, compiles
        program, target = subject.program, subject.target
        self.as_it_failed = Setup(
            subject.flags,
            CompileTarget.of(target.device, None, subject.flags).backend.kind,
            program.limits,
            subject.result.device_id or "",
            program.driver or target.driver,
        )

    def ask(self, request: Request, what: str, **changes: Any) -> Flow[FinishedTask[Any]]:
        """Its failure, if any, is the program's. Any other says nothing, and ends the search."""
        task: TaskSpec = self.pair.task(request, f"{self.subject.result.label}: {what}")
        done: FinishedTask[Any] = yield replace(task, **changes)
        if (failure := done.answer.failure) and not failure.is_programs:
            raise SearchEndedError(
                f"The search broke off, which says nothing about the program. {failure.message}"
            )
        return done

    def run(
        self,
        model: Model,
        inputs: Sequence[Tensor],
        setup: Setup,
        what: str,
        *,
        until: Step = Step.VERIFY,
        function: str | None = None,
    ) -> Flow[Run]:
        """Import, compile and call it, and keep its outputs."""
        importing = ImportRequest(
            software=self.pair.toolchain | self.pair.framework,
            model=model,
            route=Route.STOCK,
            pins=(),
            as_text=False,
            keep_dialect=False,
        )
        done = yield from self.ask(importing, what, limits=setup.limits)
        imported: Imported = done.answer
        run = Run(Step.IMPORT, imported.failure, (done.task_id,), imported)
        if run.failure or until is Step.IMPORT:
            return run
        done = yield from self.compile(imported, setup, what)
        compiled: Compiled = done.answer
        run = Run(Step.COMPILE, compiled.failure, (*run.task_ids, done.task_id), imported)
        if run.failure or until is Step.COMPILE:
            return run
        case = JobCase(name=None, calls=(JobCall(function=function, inputs=tuple(inputs)),))
        functions = compiled.functions
        if self.subject.target.stock:
            functions = tuple(each.replace(defect="") for each in functions)
        try:
            (call,) = bind_case(case, imported.functions, functions)
        except InputError as problem:
            return replace(run, failure=Failure.of(Fault.REFUSED, str(problem)))
        request = self._verify_request(imported, compiled, call, setup)
        return (yield from self.verify(run, request, self._needs(compiled, setup), setup, what))

    def compile(
        self, imported: Imported, setup: Setup, what: str, *more_flags: str
    ) -> Flow[FinishedTask[Compiled]]:
        subject = self.subject
        request = CompileRequest(
            software=self.pair.compiler,
            source=imported.name,
            files=subject.target.files | subject.program.files | {imported.name: imported.digest},
            on=tuple(subject.target.compile_on.items()),
            flags=(*setup.flags, *more_flags),
            functions=imported.functions,
            route=imported.route,
            keep_phases=False,
        )
        self._compiles.add(request.model_dump_json())
        needs, memory = self.pair.compiler_needs, compiler_memory(imported.size)
        return (yield from self.ask(request, what, needs=needs, memory=memory, limits=setup.limits))

    def verify(
        self, run: Run, request: VerifyRequest, needs: Needs, setup: Setup, what: str
    ) -> Flow[Run]:
        """On the module of an earlier run."""
        done = yield from self.ask(request, what, needs=needs, limits=setup.limits)
        verified: Verified = done.answer
        return Run(
            Step.VERIFY,
            verified.failure,
            (*run.task_ids[:2], done.task_id),
            run.imported,
            request,
            stored(verified.outputs),
            needs,
        )

    def call_framework(
        self, model: Model, function: Function, inputs: Sequence[Tensor], what: str
    ) -> Flow[Run]:
        call = BoundCall(function=function, inputs=tuple(inputs))
        request = ReferenceRequest(software=self.pair.framework, model=model, calls=(call,))
        answer = (yield from self.ask(request, what)).answer
        outputs = answer.outputs[0] if answer.outputs else ()
        return Run(Step.REFERENCE, answer.failure, outputs=outputs)

    def measure(
        self, got: Sequence[Tensor], want: Sequence[Tensor], tolerance: Tolerance
    ) -> Flow[tuple[Deviation, ...]]:
        assert self.subject.verify
        if len(got) != len(want):
            raise SearchEndedError(
                f"It gives {len(got)} outputs where {len(want)} are expected, so their values "
                "cannot be compared. Make `expect` fit the program."
            )
        request = MeasureRequest(
            software={},
            pairs=tuple(zip(got, want, strict=True)),
            tolerance=tolerance,
            conversions=self.subject.verify.conversions,
        )
        answer = (yield from self.ask(request, "compare")).answer
        if answer.failure:
            raise SearchEndedError(f"Its values could not be compared. {answer.failure.message}")
        deviations: tuple[Deviation, ...] = answer.deviations
        return deviations

    def _verify_request(
        self, imported: Imported, compiled: Compiled, call: BoundCall, setup: Setup
    ) -> VerifyRequest:
        built = (each for each in compiled.functions if each.name == call.function.name)
        conversions = type_conversions(setup.flags).items()
        return VerifyRequest(
            software=self.pair.runtime,
            position=f"{self.subject.result.id} {setup.device_id} {setup.limits.run_timeout}",
            execution=Execution(
                module=compiled.digest,
                parameters=(*self.subject.program.parameters, *imported.parameters),
                driver=setup.driver,
                calls=(call,),
                built=(next(built, call.function),),
            ),
            tolerance=Tolerance(),
            conversions={old: new for old, new in conversions if old in imported.element_types},
            keep_outputs=True,
        )

    def _needs(self, compiled: Compiled, setup: Setup) -> Needs:
        own = (code for code in compiled.code if code.kind == setup.kind)
        return Needs(
            software=tuple(self.pair.runtime.items()),
            code=next(own, CodeTarget(kind=setup.kind)),
            device_id=setup.device_id,
            may_emulate=self.subject.target.emulate,
        )
