"""From a model to a module: choosing an architecture, importing, compiling, and the fallbacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices import nvidia
from ireefleet_jobs.devices.inventory import CodeTarget, Device, KnownArch, Needs
from ireefleet_jobs.iree.backends import CompileTarget
from ireefleet_jobs.iree.flags import input_phase_flags, type_conversions, value_of
from ireefleet_jobs.iree.toolchains import LINKER
from ireefleet_jobs.iree.tuning_specs import SPEC_FLAG
from ireefleet_jobs.planning.context import BuildContext
from ireefleet_jobs.planning.dynamic import needing_fixed_sizes
from ireefleet_jobs.planning.flow import FallbackNote, FindPlacements, Flow, FoundPlacements, gather
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.building import (
    Compiled,
    CompileRequest,
    Imported,
    ImportRequest,
    Lowered,
    LowerRequest,
    Probed,
    ProbeRequest,
    ReproduceRequest,
)
from ireefleet_jobs.protocol.calls import BoundCall, Execution, PinnedFunction
from ireefleet_jobs.protocol.dispatches import Surveyed, SurveyRequest
from ireefleet_jobs.protocol.prompts import Prompt
from ireefleet_jobs.protocol.running import VerifyRequest
from ireefleet_jobs.protocol.tasks import FinishedTask, Request, TaskSpec
from ireefleet_jobs.resolve.job import InputTypes, Model, Parameters
from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.tensors.signatures import Function

A = TypeVar("A", Imported, Compiled)

_MOST_DECOMPOSED = 8
_TRIAL_TRACES = 2
_DEAF_TO_SPECS = ("cuda", "vulkan")
_COMPILER_BYTES = 384 << 20
"""About what the compiler takes for a small program. It holds a large one many times over."""
_LARGEST_SHARED = 16 << 20
"""Beyond that a source is mostly weights, which cost more to move than the input phase takes."""


@dataclass(frozen=True)
class ModelBuild:
    """How far a model has come on one route."""

    pending: PendingResult
    model: Model
    """What the framework is to load: the saved copy, if code built the model."""
    functions: tuple[Function, ...]
    """As the model declares them, whatever the route did to them."""
    imported: Imported
    compiled: Compiled | None = None
    conversions: tuple[tuple[str, str], ...] = ()
    pins: tuple[PinnedFunction, ...] = ()
    flags: tuple[str, ...] = ()
    """All that the compiler was given."""
    modules: tuple[Digest, ...] = ()
    random_weights: tuple[Parameters, ...] = ()
    module_tasks: tuple[int, ...] = ()
    """These three are of what is loaded beside it. The tasks count for a result once it has run."""

    @property
    def step(self) -> Step:
        return Step.COMPILE if self.compiled else Step.IMPORT

    @property
    def failure(self) -> Failure | None:
        return (self.compiled or self.imported).failure

    def failing(self, failure: Failure) -> "ModelBuild":
        """Put another failure in the place of its own."""
        if self.compiled:
            return replace(self, compiled=self.compiled.replace(failure=failure))
        return replace(self, imported=self.imported.replace(failure=failure))

    def as_ready_module(self) -> "ModelBuild":
        """Take a source that is itself a compiled module as the build's result."""
        module = self.imported
        if module.failure:
            return self
        compiled = Compiled(digest=module.digest, functions=module.functions, code=module.code)
        return replace(self, compiled=compiled)

    def verify_request(
        self,
        context: BuildContext,
        calls: Sequence[BoundCall],
        run_name: str,
        prompt: Prompt | None = None,
        **how: Any,
    ) -> VerifyRequest:
        """Ask for these calls on its module. `how` has further fields of the request.

        Without those, the tolerances are the default ones, and the outputs are kept.
        """
        assert self.compiled
        execution = Execution(
            module=self.compiled.digest,
            modules=self.modules,
            parameters=(
                *context.program.parameters,
                *self.random_weights,
                *self.imported.parameters,
            ),
            driver=context.program.driver or context.target.driver,
            calls=tuple(calls),
            built=tuple(map(self.as_built, calls)),
            prompt=prompt,
        )
        return VerifyRequest(
            software=context.runtime,
            position=run_name,
            execution=execution,
            conversions=dict(self.conversions),
            **how,
        )

    def as_built(self, call: BoundCall) -> Function:
        """The module's function for a call."""
        name = next((pin.name for pin in self.pins if _pin_fits(pin, call)), call.function.name)
        built = self.compiled.functions if self.compiled else ()
        return next((each for each in built if each.name == name), call.function)


def import_stock(context: BuildContext, pending: PendingResult) -> Flow[ModelBuild]:
    start = ModelBuild(pending, context.program.model, (), Imported())
    build = yield from _import(context, start, Route.STOCK)
    imported = build.imported
    # A framework reads a model and finds its functions before anything of IREE's sees it.
    is_unread = context.frontend.name == "mlir" or not (imported.functions or imported.digest)
    if is_unread:
        imported = _blaming_the_source(imported)
    return replace(
        build, imported=imported, model=imported.saved or start.model, functions=imported.functions
    )


def _blaming_the_source(answer: A) -> A:
    """Make a tool's refusal the file's fault. A crash or a limit stays what it is."""
    if answer.failure and answer.failure.code in (Fault.DIAGNOSTIC, Fault.REFUSED):
        return answer.replace(failure=answer.failure.replace(code=Fault.BAD_SOURCE))
    return answer


def build_module(
    context: BuildContext, pending: PendingResult, calls: Sequence[BoundCall], device: Device | None
) -> Flow[ModelBuild]:
    """Go from the source to a module that serves these calls, by whichever route works."""
    compile_target = context.compile_target_for(context.target)
    build = yield from import_stock(context, pending)
    if context.frontend.name == "vmfb":
        build = build.as_ready_module()
    elif not build.failure:
        build = yield from compile_for(context, build, compile_target, device)
    if has_fallback(context, build):
        build = yield from try_fallbacks(context, build, calls, compile_target, device)
    return build


def compile_for(
    context: BuildContext, build: ModelBuild, compile_target: CompileTarget, device: Device | None
) -> Flow[ModelBuild]:
    """Compile for the best architecture that suits the device. After a crash, get a reproducer."""
    toolchain = context.target.whole_toolchain
    if toolchain.build and compile_target.backend.kind == "cpu" and not toolchain.has(LINKER):
        lack = f"Toolchain {toolchain.name} has no {LINKER}, which code for a CPU needs."
        advice = "Build it with the CPU's back end, or choose another target."
        refusal = Failure.of(Fault.UNSUPPORTED, lack, advice=advice)
        return replace(build, compiled=Compiled(failure=refusal))
    architecture = yield from settle_architecture(context, build.pending, compile_target, device)
    build = replace(build, pending=architecture.pending)
    if architecture.failure:
        return replace(build, compiled=Compiled(failure=architecture.failure))
    build = yield from _compile_unless_our_flags_fail(context, build, architecture.flags)
    failure = build.failure
    if failure and failure.outcome is Outcome.CRASH:
        request = ReproduceRequest(**_compiler_call(context, build), flags=architecture.flags)
        again = yield _compiler_task(context, build, request, build.pending.label)
        build = replace(build, pending=build.pending.keeping(again.answer.files))
    if failure and failure.blames_program and architecture.doubt and not context.target.stock:
        return build.failing(failure.introduced_by(architecture.doubt))
    return build


def _compile_unless_our_flags_fail(
    context: BuildContext, imported: ModelBuild, flags: tuple[str, ...]
) -> Flow[ModelBuild]:
    """A failure that only our own choice of flags brings about is no verdict on the program."""
    build = yield from compile_with(context, imported, flags)
    ours = context.added_for_generating(flags)
    if not (ours and build.failure and build.failure.blames_program):
        return build
    plain = yield from compile_with(context, imported, tuple(f for f in flags if f not in ours))
    if plain.failure:
        return plain if not plain.failure.blames_program else build
    warning = (
        "It was built without the flags that ireefleet adds for generating, so it may be slower. "
        f"With them, it does not compile: {build.failure.summary}"
    )
    return replace(plain, pending=plain.pending.noting(warning))


def compile_with(
    context: BuildContext, build: ModelBuild, flags: tuple[str, ...]
) -> Flow[ModelBuild]:
    """Compile what was imported, with exactly these flags."""
    imported = build.imported
    build = replace(build, flags=flags)
    request = CompileRequest(
        **_compiler_call(context, build),
        flags=flags,
        functions=imported.functions,
        route=imported.route,
        keep_phases="phases" in context.program.keep_ir,
        lowered=(yield from _lower_for_all(context, build, flags)),
    )
    done: FinishedTask[Compiled] = yield _compiler_task(
        context, build, request, build.pending.label
    )
    compiled = done.answer
    pending = build.pending.after(done).noting(compile=compiled.cost)
    if not compiled.failure:
        pending = pending.noting(
            artifact=compiled.digest,
            pinned_to=imported.pinned_to or None,
            weights_size=imported.parameters_size or None,
        )
    # A build folder may know more than the installed release, which has read its source for it.
    if imported.failure and imported.failure.code is Fault.BAD_SOURCE and not context.target.build:
        compiled = _blaming_the_source(compiled)
    if context.target.stock:  # The user's own flags decide, and nothing is converted to fit.
        functions = tuple(each.replace(defect="") for each in compiled.functions)
        compiled = compiled.replace(functions=functions)
        return replace(
            build, pending=pending, functions=functions or build.functions, compiled=compiled
        )
    conversions = tuple(
        (old, new) for old, new in type_conversions(flags).items() if old in imported.element_types
    )
    if not compiled.failure:
        pending = pending.noting(*_demotion_warnings(conversions))
    functions = build.functions or compiled.functions
    return replace(
        build, pending=pending, functions=functions, compiled=compiled, conversions=conversions
    )


def survey_of(context: BuildContext, build: ModelBuild) -> Flow[Surveyed]:
    """List the dispatches of a module that was compiled."""
    request = SurveyRequest(**_compiler_call(context, build), flags=build.flags)
    done: FinishedTask[Surveyed] = yield _compiler_task(
        context, build, request, build.pending.label
    )
    return done.answer


def _compiler_call(context: BuildContext, build: ModelBuild) -> dict[str, Any]:
    imported = build.imported
    return {
        "software": context.compiler,
        "source": imported.name,
        "files": context.target.files | context.program.files | {imported.name: imported.digest},
        "on": tuple(context.target.compile_on.items()),
    }


def _compiler_task(
    context: BuildContext, build: ModelBuild, request: Request, label: str
) -> TaskSpec:
    task = context.task(request, label, context.compiler_needs)
    return replace(task, memory=_COMPILER_BYTES + 12 * build.imported.size)


def _lower_for_all(
    context: BuildContext, build: ModelBuild, flags: Sequence[str]
) -> Flow[Lowered | None]:
    """Run the input phase that several targets share. If it fails, the whole compile says how."""
    shared_flags = _shared_input_flags(context, build.imported, flags)
    if shared_flags is None:
        return None
    request = LowerRequest(**_compiler_call(context, build), flags=shared_flags)
    done: FinishedTask[Lowered] = yield _compiler_task(
        context, build, request, context.program.name
    )
    return None if done.answer.failure else done.answer


def _shared_input_flags(
    context: BuildContext, source: Imported, flags: Sequence[str]
) -> tuple[str, ...] | None:
    """The input phase's flags, if another target has the same: alone, two calls only cost more."""
    early = input_phase_flags(flags)
    if early is None or source.size > _LARGEST_SHARED or "phases" in context.program.keep_ir:
        return None
    peers = (
        t
        for t in context.job.targets_of(context.program)
        if t.toolchain == context.target.toolchain
    )
    alike = (
        t
        for t in peers
        if input_phase_flags(context.compile_target_for(t).compiler_flags(None)) == early
    )
    return early if len(list(islice(alike, 2))) == 2 else None


def has_fallback(context: BuildContext, build: ModelBuild) -> bool:
    """Say whether another route is worth a try. After a limit it is not, only after a refusal."""
    refused = build.failure and build.failure.outcome in (Outcome.ERROR, Outcome.CRASH)
    refused = refused and not (context.program.model.stock_import or context.program.has_one_route)
    can_be_called = any(not each.defect for each in build.functions)
    routes = (
        r for r in context.frontend.fallbacks if r is not Route.DECOMPOSED or _refused_by(build)
    )
    return bool(refused and can_be_called and any(routes))


def try_fallbacks(
    context: BuildContext,
    stock: ModelBuild,
    calls: Sequence[BoundCall],
    compile_target: CompileTarget | None,
    device: Device | None,
) -> Flow[ModelBuild]:
    """The first route that works for these calls; else the stock one, with what the others said."""
    assert stock.failure
    pins, pending = _pins_of(calls), stock.pending
    if not all(type.is_static for pin in pins for type in pin.inputs):
        return stock  # A size that only an earlier call settles cannot be pinned.
    is_dynamic = any(call.function.is_dynamic for call in calls)
    failure = stock.failure
    first = f"The stock route failed at {stock.step}: {failure.message}"
    yield FallbackNote(
        pending.position,
        pending.case.name if pending.case else None,
        pending.label,
        first,
        pending.task_ids,
    )
    for number, route in enumerate(context.frontend.fallbacks, start=1):
        if route is Route.PINNED and not is_dynamic:
            continue
        if route is Route.DECOMPOSED:
            build = yield from _decompose(context, stock, compile_target, device)
        else:
            start = replace(stock, pending=pending, compiled=None, pins=pins)
            build = yield from _import(context, start, route)
            if compile_target and not build.failure:
                build = yield from compile_for(context, build, compile_target, device)
        build = replace(build, pending=build.pending.but(fallback=number))
        if not build.failure and route is Route.DECOMPOSED:
            return build
        if not build.failure and is_dynamic and context.program.model.dynamic:
            return stock.failing(needing_fixed_sizes(stock.failure))
        if not build.failure:
            shapes = "+".join(str(type) for pin in pins for type in pin.inputs)
            warning = (
                f"The stock route failed at {stock.step}, so the {route} route was taken: "
                "the module serves only the shapes that it was made for."
            )
            pinned_to = shorten(shapes, 80) if is_dynamic else None
            return replace(build, pending=build.pending.noting(warning, shapes=pinned_to))
        if not build.failure.blames_program:  # The route might have worked, so there is no verdict.
            return build.failing(build.failure.followed_by(first))
        pending = pending.but(task_ids=build.pending.task_ids)
        failure = failure.followed_by(f"The {route} route failed too: {build.failure.summary}")
    return replace(stock, pending=pending).failing(failure)


def can_trace_again(context: BuildContext, build: ModelBuild) -> bool:
    """Whether a failed model is traced for open sizes, and might work for one case's own."""
    model, failure = context.program.model, build.failure
    is_refused = failure and failure.outcome in (Outcome.ERROR, Outcome.CRASH)
    if not (is_refused and model.is_traced_here):
        return False
    return bool(build.compiled) if model.dynamic else len(model.input_types) > 1


def trace_alone(
    context: BuildContext, failed: ModelBuild, own: tuple[InputTypes, ...], device: Device | None
) -> Flow[ModelBuild]:
    """Trace a model for one case's types, since no one module serves all of its cases."""
    assert failed.failure
    model, pending = context.program.model, failed.pending

    def traced_for(types: Sequence[InputTypes]) -> Flow[ModelBuild]:
        fixed = model.replace(input_types=tuple(types), dynamic=False)
        alone = replace(context, program=context.program.replace(model=fixed))
        return build_module(alone, pending, (), device)

    if model.dynamic:
        fixed = yield from traced_for(model.input_types[:1])
        return failed if fixed.failure else failed.failing(needing_fixed_sizes(failed.failure))
    # Two sets of types stand for the rest, so that a broken model is not tried for hundreds.
    trials = model.input_types[:_TRIAL_TRACES]
    if not any(types in trials for types in own):
        tried = yield from gather([traced_for([types]) for types in trials])
        if all(each.failure for each in tried):
            return failed
    build = yield from traced_for(own)
    if build.failure:
        return build
    types = (each.values() if isinstance(each, dict) else each for each in own)
    shapes = shorten("+".join(str(type) for each in types for type in each), 80)
    warning = (
        f"No one module serves all the cases, since that failed at {failed.step}, so each set of "
        f"sizes has its own. {failed.failure.summary}"
    )
    pending = build.pending.noting(warning, shapes=shapes)
    return replace(build, pending=pending.but(fallback=len(context.frontend.fallbacks) + 1))


def _decompose(
    context: BuildContext,
    build: ModelBuild,
    compile_target: CompileTarget | None,
    device: Device | None,
) -> Flow[ModelBuild]:
    """The compiler names one operation at a time, so go on while it names a new one."""
    named: list[str] = []
    while len(named) < _MOST_DECOMPOSED and (op := _refused_by(build)) and op not in named:
        named.append(op)
        pending = build.pending.but(warnings=())  # Each import words its warning anew.
        start = replace(build, pending=pending, compiled=None)
        build = yield from _import(context, start, Route.DECOMPOSED, tuple(sorted(named)))
        if compile_target and not build.failure:
            build = yield from compile_for(context, build, compile_target, device)
    warnings = (*context.target.warnings, *context.program.warnings, *build.pending.warnings)
    return replace(build, pending=build.pending.but(warnings=warnings))


def _refused_by(build: ModelBuild) -> str:
    """Give the operation of PyTorch's that the compiler's diagnostic is about, if any."""
    operation = build.failure.operation if build.compiled and build.failure else ""
    return operation if operation.startswith("aten.") else ""


def _import(
    context: BuildContext, build: ModelBuild, route: Route, decompose: tuple[str, ...] = ()
) -> Flow[ModelBuild]:
    request = ImportRequest(
        software=context.toolchain | context.framework,
        model=build.model,
        route=route,
        pins=build.pins,
        as_text=context.job.import_only and context.frontend.name == "mlir",
        keep_dialect="framework" in context.program.keep_ir,
        decompose=decompose,
    )
    done: FinishedTask[Imported] = yield context.task(request, context.program.name)
    imported = done.answer
    pending = build.pending.after(done).noting(route=imported.route or None)
    if imported.digest and "input" in context.program.keep_ir:
        pending = pending.keeping({f"input/{imported.name}": imported.digest})
    return replace(build, pending=pending, imported=imported)


def _pins_of(calls: Sequence[BoundCall]) -> tuple[PinnedFunction, ...]:
    """A function keeps its name for the first shapes that it is called with."""
    pins: list[PinnedFunction] = []
    for call in calls:
        if not any(_pin_fits(pin, call) for pin in pins):
            function = call.function.name
            earlier = sum(pin.function == function for pin in pins)
            name = f"{function}__{earlier + 1}" if earlier else function
            pins.append(
                PinnedFunction(
                    name=name, function=function, inputs=tuple(t.type for t in call.inputs)
                )
            )
    return tuple(pins)


def _pin_fits(pin: PinnedFunction, call: BoundCall) -> bool:
    return (pin.function, pin.inputs) == (call.function.name, tuple(t.type for t in call.inputs))


def _demotion_warnings(conversions: Sequence[tuple[str, str]]) -> Iterator[str]:
    for old, new in conversions:
        if int(new.lstrip("bfi")) < int(old.lstrip("bfi")):
            flag = f"--iree-input-demote-{old}-to-{new}=false"
            yield f"{old} was demoted to {new}, which loses precision. {flag} would keep it."


@dataclass(frozen=True)
class ArchChoice:
    pending: PendingResult
    """With the architecture, and a warning wherever that is not what was asked for."""
    flags: tuple[str, ...] = ()
    doubt: str = ""
    """What to say first if the compiler then fails."""
    failure: Failure | None = None


def settle_architecture(
    context: BuildContext,
    pending: PendingResult,
    wanted: CompileTarget,
    device: Device | None,
) -> Flow[ArchChoice]:
    known, candidates = None, wanted.candidates(device)
    workarounds: tuple[str, ...] = ()
    if candidates:
        request = ProbeRequest(
            software=context.compiler,
            kind=wanted.backend.kind,
            candidates=candidates,
            flags=wanted.backend.workarounds(candidates[0]),
        )
        done: FinishedTask[Probed] = yield context.task(
            request, candidates[0], context.compiler_needs
        )
        if done.answer.failure:
            return ArchChoice(pending.after(done), failure=done.answer.failure)
        known, workarounds = done.answer.known, done.answer.flags
    if known and not device and context.target.run and not context.job.bundling:
        device = yield from _with_oldest_driver(context, known)
    flags = wanted.compiler_flags(device, known, workarounds)
    arch = known.name if known else wanted.arch_on(device)
    pending = pending.noting(*_warnings(wanted, arch, known, device, flags), arch=arch)
    return ArchChoice(pending, flags, _doubt(wanted, is_unknown=bool(candidates) and not known))


def _with_oldest_driver(context: BuildContext, known: KnownArch) -> Flow[Device | None]:
    """Find the fitting GPU with the oldest driver, since all others load what that one does."""
    code = CodeTarget(kind=known.code.kind, arch=known.code.arch)
    found: FoundPlacements = yield FindPlacements(
        Needs(code=code, on=tuple(context.target.on.items())), timeout=0
    )
    return min(found.devices, key=nvidia.driver_age, default=None)


def _warnings(
    wanted: CompileTarget,
    arch: str,
    known: KnownArch | None,
    device: Device | None,
    flags: tuple[str, ...],
) -> Iterator[str]:
    if wanted.backend.kind in _DEAF_TO_SPECS and value_of(flags, SPEC_FLAG):
        yield (
            f"IREE 3.14 ignores {SPEC_FLAG} for {wanted.backend.kind}, so the spec may have had no "
            "effect. Give it with --iree-codegen-transform-dialect-library."
        )
    if wanted.arch and arch != wanted.arch:
        yield (
            f"This IREE does not know {wanted.arch}, so it was built for {arch}, which runs there."
        )
    if (
        wanted.is_host
        and device
        and wanted.backend.kind == "vulkan"
        and arch == wanted.backend.baseline
    ):
        yield (
            f"IREE has no target for {device.name}, so it was built for {arch}, a profile for "
            "phones. Its times may be far from the device's best. To choose another, state `arch`."
        )
    for flag in wanted.backend.driver_flags(known.code, device) if known and device else ():
        assert known
        if flag in flags:
            usual = nvidia.show_ptx(nvidia.ptx_of(known.code))
            yield f"It was built with {flag}, since a GPU's driver is too old for {usual}."


def _doubt(wanted: CompileTarget, *, is_unknown: bool) -> str:
    if is_unknown and wanted.has_own_arch_flag and not wanted.has_unusual_arch:
        return (
            f"This IREE does not know {wanted.arch}. In place of {wanted.backend.arch_flag}, state "
            f'arch = "{wanted.arch}" on the target, which takes the nearest one that it knows.'
        )
    if wanted.has_unusual_arch:
        return (
            f"Is '{wanted.arch}' an architecture that IREE knows, like {wanted.backend.baseline}?"
        )
    return ""
