"""From a model to a module: importing and compiling, by the stock route or by a fallback."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, TypeVar

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.devices.inventory import Device
from ireefleet_jobs.iree.flags import input_phase_flags, type_conversions
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.planning.architecture import settle_architecture
from ireefleet_jobs.planning.flow import FallbackNote, Flow
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.calls import BoundCall, Execution, PinnedFunction
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.protocol.steps.compile import Compiled, CompileRequest
from ireefleet_jobs.protocol.steps.importing import Imported, ImportRequest
from ireefleet_jobs.protocol.steps.lower import Lowered, LowerRequest
from ireefleet_jobs.protocol.steps.reproduce import ReproduceRequest
from ireefleet_jobs.protocol.tasks import FinishedTask, TaskSpec
from ireefleet_jobs.resolve.job import Model
from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.tensors.signatures import Function

A = TypeVar("A", Imported, Compiled)

_MOST_DECOMPOSED = 8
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

    @property
    def step(self) -> Step:
        return Step.COMPILE if self.compiled else Step.IMPORT

    @property
    def failure(self) -> Failure | None:
        return (self.compiled or self.imported).failure

    def failing(self, message: str) -> "ModelBuild":
        """With its failure in other words."""
        assert self.failure
        failure = self.failure.replace(message=message)
        if self.compiled:
            return replace(self, compiled=self.compiled.replace(failure=failure))
        return replace(self, imported=self.imported.replace(failure=failure))

    def as_ready_module(self) -> "ModelBuild":
        """Where the source is itself a compiled module."""
        module = self.imported
        if module.failure:
            return self
        compiled = Compiled(digest=module.digest, functions=module.functions, code=module.code)
        return replace(self, compiled=compiled)

    def execution_of(self, pair: ProgramOnTarget, calls: tuple[BoundCall, ...]) -> Execution:
        assert self.compiled
        return Execution(
            module=self.compiled.digest,
            parameters=(*pair.program.parameters, *self.imported.parameters),
            driver=pair.program.driver or pair.target.driver,
            calls=calls,
            built=tuple(map(self.as_built, calls)),
        )

    def as_built(self, call: BoundCall) -> Function:
        """The module's function for a call."""
        name = next((pin.name for pin in self.pins if _pin_fits(pin, call)), call.function.name)
        built = self.compiled.functions if self.compiled else ()
        return next((each for each in built if each.name == name), call.function)


def import_stock(pair: ProgramOnTarget, pending: PendingResult) -> Flow[ModelBuild]:
    start = ModelBuild(pending, pair.program.model, (), Imported())
    build = yield from _import(pair, start, Route.STOCK)
    imported = build.imported
    # A framework reads a model and finds its functions before anything of IREE's sees it.
    is_unread = pair.frontend.name == "mlir" or not (imported.functions or imported.digest)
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


def compile_for(
    pair: ProgramOnTarget, build: ModelBuild, compile_target: CompileTarget, device: Device | None
) -> Flow[ModelBuild]:
    architecture = yield from settle_architecture(pair, build.pending, compile_target, device)
    if failure := architecture.failure:
        return replace(build, pending=architecture.pending, compiled=Compiled(failure=failure))
    imported, flags = build.imported, architecture.flags
    call: dict[str, Any] = {
        "software": pair.compiler,
        "source": imported.name,
        "files": pair.target.files | pair.program.files | {imported.name: imported.digest},
        "on": tuple(pair.target.compile_on.items()),
    }

    def task_for(request: Request, label: str) -> TaskSpec:
        task = pair.task(request, label, pair.compiler_needs)
        return replace(task, memory=compiler_memory(imported.size))

    lowered: Lowered | None = None
    if (early := _shared_input_flags(pair, imported, flags)) is not None:
        lowered = (yield task_for(LowerRequest(**call, flags=early), pair.program.name)).answer
    request = CompileRequest(
        **call,
        flags=flags,
        functions=imported.functions,
        route=imported.route,
        keep_phases="phases" in pair.program.keep_ir,
        lowered=lowered
        if lowered and not lowered.failure
        else None,  # Else let it say how it fails.
    )
    done: FinishedTask[Compiled] = yield task_for(request, build.pending.label)
    pending = architecture.pending.after(done).noting(compile=done.answer.cost)
    # A build folder may know more than the installed release, which has read its source for it.
    if imported.failure and imported.failure.code is Fault.BAD_SOURCE and not pair.target.build:
        done = replace(done, answer=_blaming_the_source(done.answer))
    if done.answer.failure and done.answer.failure.outcome is Outcome.CRASH:
        again = yield task_for(ReproduceRequest(**call, flags=flags), build.pending.label)
        pending = pending.keeping(again.answer.files)
    conversions = [
        each for each in type_conversions(flags).items() if each[0] in imported.element_types
    ]
    if pair.target.stock:  # The user's own flags decide, and nothing is converted to fit.
        functions = tuple(each.replace(defect="") for each in done.answer.functions)
        pending = pending.noting(artifact=done.answer.digest or None)
        compiled = done.answer.replace(functions=functions)
        return replace(
            build, pending=pending, functions=functions or build.functions, compiled=compiled
        )
    if not done.answer.failure:
        pending = pending.noting(*_demotion_warnings(conversions), artifact=done.answer.digest)
    elif done.answer.failure.is_programs and (doubt := architecture.doubt):
        failure = done.answer.failure.replace(message=f"{doubt}\n{done.answer.failure.message}")
        done = replace(done, answer=done.answer.replace(failure=failure))
    functions = build.functions or done.answer.functions
    return replace(
        build,
        pending=pending,
        functions=functions,
        compiled=done.answer,
        conversions=tuple(conversions),
    )


def compiler_memory(source_size: int) -> int:
    return _COMPILER_BYTES + 12 * source_size


def _shared_input_flags(
    pair: ProgramOnTarget, source: Imported, flags: Sequence[str]
) -> tuple[str, ...] | None:
    """The input phase's flags, if another target has the same: alone, two calls only cost more."""
    early = input_phase_flags(flags)
    if early is None or source.size > _LARGEST_SHARED or "phases" in pair.program.keep_ir:
        return None
    peers = (t for t in pair.job.targets_of(pair.program) if t.toolchain == pair.target.toolchain)
    alike = (
        t
        for t in peers
        if input_phase_flags(pair.compile_target_for(t).compiler_flags(None)) == early
    )
    return early if len(list(islice(alike, 2))) == 2 else None


def has_fallback(pair: ProgramOnTarget, build: ModelBuild) -> bool:
    """Only the tools' own refusals are worth another route: a limit would be met again."""
    refused = build.failure and build.failure.outcome in (Outcome.ERROR, Outcome.CRASH)
    can_be_called = any(not each.defect for each in build.functions)
    routes = (r for r in pair.frontend.fallbacks if r is not Route.DECOMPOSED or _refused_by(build))
    return bool(refused and can_be_called and any(routes))


def try_fallbacks(
    pair: ProgramOnTarget,
    stock: ModelBuild,
    calls: Sequence[BoundCall],
    compile_target: CompileTarget | None,
    device: Device | None,
) -> Flow[ModelBuild]:
    """The first route that works for these calls; else the stock one, with what the others said."""
    assert stock.failure
    pins, pending = _pins_of(calls), stock.pending
    is_dynamic = any(call.function.is_dynamic for call in calls)
    said = [stock.failure.message]
    first = f"The stock route failed at {stock.step}: {stock.failure.message}"
    yield FallbackNote(
        pending.position,
        pending.case.name if pending.case else None,
        pending.label,
        first,
        pending.task_ids,
    )
    for number, route in enumerate(pair.frontend.fallbacks, start=1):
        if route is Route.PINNED and not is_dynamic:
            continue
        if route is Route.DECOMPOSED:
            build = yield from _decompose(pair, stock, compile_target, device)
        else:
            start = replace(stock, pending=pending, compiled=None, pins=pins)
            build = yield from _import(pair, start, route)
            if compile_target and not build.failure:
                build = yield from compile_for(pair, build, compile_target, device)
        build = replace(build, pending=build.pending.but(fallback=number))
        if not build.failure and route is Route.DECOMPOSED:
            return build
        if not build.failure:
            shapes = "+".join(str(type) for pin in pins for type in pin.inputs)
            warning = (
                f"The stock route failed at {stock.step}, so the {route} route was taken: "
                "the module serves only the shapes that it was made for."
            )
            variant = shorten(shapes, 80) if is_dynamic else None
            return replace(build, pending=build.pending.noting(warning, variant=variant))
        if not build.failure.is_programs:  # The route might have worked, so there is no verdict.
            return build.failing(f"{build.failure.message}\n{first}")
        pending = pending.but(task_ids=build.pending.task_ids)
        said.append(f"The {route} route failed too: {build.failure.message.partition(chr(10))[0]}")
    return replace(stock, pending=pending).failing("\n".join(said))


def _decompose(
    pair: ProgramOnTarget,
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
        build = yield from _import(pair, start, Route.DECOMPOSED, tuple(sorted(named)))
        if compile_target and not build.failure:
            build = yield from compile_for(pair, build, compile_target, device)
    warnings = (*pair.target.warnings, *pair.program.warnings, *build.pending.warnings)
    return replace(build, pending=build.pending.but(warnings=warnings))


def _refused_by(build: ModelBuild) -> str:
    """The operation of PyTorch's that the compiler's diagnostic is about, if any."""
    message = build.failure.message if build.compiled and build.failure else ""
    named = re.search(r"torch\.(aten\.\w+(?:\.\w+)?)", message)
    return named[1] if named else ""


def _import(
    pair: ProgramOnTarget, build: ModelBuild, route: Route, decompose: tuple[str, ...] = ()
) -> Flow[ModelBuild]:
    request = ImportRequest(
        software=pair.toolchain | pair.framework,
        model=build.model,
        route=route,
        pins=build.pins,
        as_text=pair.job.import_only and pair.frontend.name == "mlir",
        keep_dialect="framework" in pair.program.keep_ir,
        decompose=decompose,
    )
    done: FinishedTask[Imported] = yield pair.task(request, pair.program.name)
    imported = done.answer
    pending = build.pending.after(done).noting(route=imported.route or None)
    if imported.digest and "input" in pair.program.keep_ir:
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
