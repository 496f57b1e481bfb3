"""The way of one program to one target: import, compile, and for each case verify and time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ireefleet_jobs.devices import Code, Device, Needs, toolchain_software
from ireefleet_jobs.flags import layer, type_conversions
from ireefleet_jobs.frontends import FRONTENDS
from ireefleet_jobs.job import Job, JobProgram, JobTarget
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.cases import bind
from ireefleet_jobs.planning.flow import Find, Flow, Fork, Found
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.targets import Aim
from ireefleet_jobs.tasks import (
    Answer,
    BenchmarkRequest,
    BoundCall,
    Compiled,
    CompileRequest,
    Done,
    Execution,
    Imported,
    ImportRequest,
    Referenced,
    ReferenceRequest,
    Request,
    TaskSpec,
    Timed,
    Verified,
    VerifyRequest,
)
from ireefleet_jobs.tensors.sources import Drawn


@dataclass(frozen=True)
class Build:
    """A module that is ready to run, and where it may."""

    compiled: Compiled
    conversions: dict[str, str]
    needs: Needs


class Pipeline:
    def __init__(
        self, job: Job, indices: tuple[int, int], program: JobProgram, target: JobTarget
    ) -> None:
        self.job, self.program, self.target = job, program, target
        self.frontend = FRONTENDS[program.model.frontend]
        self.aim = Aim.of(target.device, target.arch, layer(target.flags, program.flags))
        self.start = Draft(indices, program, target)
        # Learned on the way, before any flow forks:
        self.toolchain: dict[str, str] = {}
        self.framework: dict[str, str] = {}
        self.imported = Imported()

    def run(self) -> Flow[None]:
        toolchain, frontend = toolchain_software(self.target.toolchain), self.frontend.name
        found = yield from self._find(Needs(software=((toolchain, ""), (frontend, ""))))
        if not found.sites:
            yield from self._end(self.start, Step.IMPORT, Outcome.UNPLACEABLE, found.lack)
            return
        software = found.sites[0].node.software
        self.toolchain = {toolchain: software[toolchain]}
        self.framework = {frontend: software[frontend]}

        request = ImportRequest(software=self.toolchain | self.framework, model=self.program.model)
        done: Done[Imported] = yield self._task(request, self.program.name)
        draft, self.imported = self.start.after(done), done.answer
        # Reading MLIR only finds its signatures. Whether it is valid is the compiler's to say.
        goes_on = frontend == "mlir" and self.imported.digest and not self.job.import_only
        if self.imported.failure and not goes_on:
            yield from self._fail(draft, Step.IMPORT, self.imported)
        elif self.job.import_only:
            draft = draft.noting(artifact=self.imported.digest, functions=self.imported.functions)
            yield draft.verdict(Step.IMPORT, Outcome.IMPORTED)
        elif frontend == "vmfb":
            yield from self._use_ready_module(draft)
        elif self.aim.arch or not self.target.run:
            yield from self._compile(draft, None)
        else:
            yield from self._compile_for_devices(draft)

    def _use_ready_module(self, draft: Draft) -> Flow[None]:
        module, kind = self.imported, self.aim.backend.kind
        kinds = [code.kind for code in module.code]
        if kinds and kind not in kinds and not self.target.implied:
            problem = f"The module holds code for {kinds[0]}, not {kind}. Use --target {kinds[0]}."
            yield from self._end(draft, Step.IMPORT, Outcome.ERROR, problem)
            return
        compiled = Compiled(digest=module.digest, functions=module.functions, code=module.code)
        needs = self._needs_of(compiled)
        assert needs.code
        draft = draft.noting(artifact=module.digest, arch=needs.code.arch or None)
        yield from self._place(draft, Build(compiled, {}, needs), None)

    def _compile_for_devices(self, draft: Draft) -> Flow[None]:
        found = yield from self._find(self._needs_of(Compiled()))
        if not found.sites:
            yield from self._end(draft, Step.COMPILE, Outcome.UNPLACEABLE, found.lack)
        yield Fork(self._compile(*each) for each in self._spread(draft, found))

    def _compile(self, draft: Draft, device: Device | None) -> Flow[None]:
        imported, flags = self.imported, self.aim.compiler_flags(device)
        request = CompileRequest(
            software=self.toolchain,
            source=imported.name,
            files=self.target.files | self.program.files | {imported.name: imported.digest},
            flags=flags,
            functions=imported.functions,
        )
        done: Done[Compiled] = yield self._task(request, draft.label)
        draft = draft.after(done).noting(arch=self.aim.arch_on(device))
        if done.answer.failure:
            yield from self._fail(draft, Step.COMPILE, done.answer)
            return
        conversions = type_conversions(flags)
        conversions = {
            old: new for old, new in conversions.items() if old in imported.element_types
        }
        draft = draft.noting(*_demotion_warnings(conversions), artifact=done.answer.digest)
        yield from self._place(
            draft, Build(done.answer, conversions, self._needs_of(done.answer)), device
        )

    def _place(self, draft: Draft, build: Build, chosen: Device | None) -> Flow[None]:
        """Start the cases on each device that the target spreads over."""
        if not self.target.run:
            yield draft.verdict(Step.COMPILE, Outcome.COMPILED)
            return
        found = Found([]) if chosen else (yield from self._find(build.needs))
        if found.lack:
            yield from self._end(draft, Step.VERIFY, Outcome.UNPLACEABLE, found.lack)
            return
        for placed, device in [(draft, chosen)] if chosen else self._spread(draft, found):
            needs = build.needs
            if self.target.spread == "each-device":
                needs = needs.replace(device_id=device.id)
            elif self.target.spread == "each-arch":
                needs = needs.replace(on=(*needs.on, ("arch", device.arch)))
            drafts = placed.per_result(self.job, self._functions(build))
            yield Fork([self._case(each, replace(build, needs=needs)) for each in drafts])

    def _case(self, draft: Draft, build: Build) -> Flow[None]:
        case, built = draft.case, build.compiled.functions
        try:
            if case is None:
                raise ValueError("The program exports no function to run. Make one public.")
            calls = tuple(bind(call, self._functions(build), built) for call in case.calls)
        except ValueError as problem:
            yield draft.verdict(Step.VERIFY, Outcome.ERROR, str(problem))
            return

        uses_reference = bool(self.frontend.extra) and any(c.expect is None for c in calls)
        model = self.imported.saved or self.program.model
        if uses_reference:
            bare = tuple(call.replace(expect=None) for call in calls)
            request = ReferenceRequest(software=self.framework, model=model, calls=bare)
            referenced: Done[Referenced] = yield self._task(request, draft.label)
            draft = draft.after(referenced)
            if referenced.answer.failure:
                yield from self._fail(draft, Step.REFERENCE, referenced.answer)
                return
            calls = tuple(
                call.replace(expect=outputs) if call.expect is None else call
                for call, outputs in zip(calls, referenced.answer.outputs, strict=True)
            )

        execution = Execution(
            module=build.compiled.digest,
            parameters=self.program.parameters,
            calls=calls,
            built=tuple(_as_built(call, built) for call in calls),
        )
        is_random = any(isinstance(tensor, Drawn) for call in calls for tensor in call.inputs)
        verify = VerifyRequest(
            software=self.toolchain,
            position=draft.position,
            execution=execution,
            tolerance=case.tolerance,
            conversions=build.conversions,
            keep_outputs=self.job.keep_outputs,
            random_reference=uses_reference and is_random,
        )
        verified: Done[Verified] = yield self._task(verify, draft.label, build.needs)
        draft = draft.after(verified).noting(outputs=list(verified.answer.outputs))
        if verified.answer.failure:
            yield from self._fail(draft, Step.VERIFY, verified.answer)
            return
        outcome = Outcome.PASSED if verified.answer.compared else Outcome.RAN
        if case.benchmark is None:
            yield draft.verdict(Step.VERIFY, outcome)
            return

        # On the very device that verified it, with the framework beside it where that node has it.
        needs = build.needs.replace(device_id=verified.device_id, alone=True)
        both = needs.replace(software=(*needs.software, *self.framework.items()))
        beside = self.frontend.extra and (yield Find(both, timeout=0)).sites
        benchmark = BenchmarkRequest(
            software=self.toolchain,
            position=draft.position,
            execution=execution.replace(calls=tuple(c.replace(expect=None) for c in calls)),
            settings=case.benchmark,
            reference=model if beside else None,
        )
        timed: Done[Timed] = yield self._task(benchmark, draft.label, both if beside else needs)
        draft = draft.after(timed).noting(timing=timed.answer.timing)
        if timed.answer.failure:
            yield from self._fail(draft, Step.BENCHMARK, timed.answer)
        else:
            yield draft.verdict(Step.BENCHMARK, outcome)

    def _functions(self, build: Build) -> Sequence[Function]:
        return self.imported.functions or build.compiled.functions

    def _needs_of(self, compiled: Compiled) -> Needs:
        """The module's own word on what it runs on; one with no kernels has none to give."""
        kind = self.aim.backend.kind
        code = sorted(compiled.code, key=lambda code: code.kind != kind) or [Code(kind=kind)]
        return Needs(
            software=tuple(self.toolchain.items()), code=code[0], on=tuple(self.target.on.items())
        )

    def _spread(self, draft: Draft, found: Found) -> list[tuple[Draft, Device]]:
        chosen: dict[str, Device] = {}
        for device in sorted((s.device for s in found.sites if s.device), key=lambda d: d.id):
            site = {"any": "", "each-arch": device.arch, "each-device": device.id}
            chosen.setdefault(site[self.target.spread], device)
        return [(replace(draft, site=site), device) for site, device in chosen.items()]

    def _find(self, needs: Needs) -> Flow[Found]:
        found: Found = yield Find(needs, self.program.limits.device_timeout)
        return found

    def _task(self, request: Request, label: str, needs: Needs | None = None) -> TaskSpec:
        needs = needs or Needs(software=tuple(request.software.items()))
        return TaskSpec(request, needs, self.program.limits, label)

    def _fail(self, draft: Draft, step: Step, answer: Answer) -> Flow[None]:
        assert answer.failure
        yield from self._end(draft, step, answer.failure.outcome, answer.failure.message)

    def _end(self, draft: Draft, step: Step, outcome: Outcome, message: str) -> Flow[None]:
        """Give the outcome to every result that lies beyond this point."""
        for each in [draft] if draft.case else draft.per_result(self.job, self.imported.functions):
            yield each.verdict(step, outcome, message)


def _as_built(call: BoundCall, built: Sequence[Function]) -> Function:
    return next((f for f in built if f.name == call.function.name), call.function)


def _demotion_warnings(conversions: dict[str, str]) -> Iterator[str]:
    for old, new in conversions.items():
        if int(new.lstrip("bfi")) < int(old.lstrip("bfi")):
            flag = f"--iree-input-demote-{old}-to-{new}=false"
            yield f"{old} was demoted to {new}, which loses precision. {flag} would keep it."
