"""From a model to a module: importing and compiling, by the stock route or by a fallback."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ireefleet_jobs.answers import Compiled, Imported, Lowered
from ireefleet_jobs.devices import Device
from ireefleet_jobs.faults import Failure
from ireefleet_jobs.flags import input_phase_flags, type_conversions
from ireefleet_jobs.frontends import Route
from ireefleet_jobs.job import Model
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.architecture import settle_architecture
from ireefleet_jobs.planning.flow import Flow, Note
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.targets import Aim
from ireefleet_jobs.tasks import (
    BoundCall,
    CompileRequest,
    Done,
    ImportRequest,
    LowerRequest,
    Pin,
    ReproduceRequest,
    Request,
    TaskSpec,
)
from ireefleet_jobs.text import shorten

_COMPILER_BYTES = 384 << 20
"""About what the compiler takes for a small program. It holds a large one many times over."""
_LARGEST_SHARED = 16 << 20
"""Beyond that a source is mostly weights, which cost more to move than the input phase takes."""


@dataclass(frozen=True)
class Build:
    """How far a model has come on one route."""

    draft: Draft
    model: Model
    """What the framework is to load: the saved copy, if code built the model."""
    functions: tuple[Function, ...]
    """As the model declares them, whatever the route did to them."""
    imported: Imported
    compiled: Compiled | None = None
    conversions: tuple[tuple[str, str], ...] = ()
    pins: tuple[Pin, ...] = ()

    @property
    def step(self) -> Step:
        return Step.COMPILE if self.compiled else Step.IMPORT

    @property
    def failure(self) -> Failure | None:
        return (self.compiled or self.imported).failure

    def failing(self, message: str) -> "Build":
        """With its failure in other words."""
        assert self.failure
        failure = self.failure.replace(message=message)
        if self.compiled:
            return replace(self, compiled=self.compiled.replace(failure=failure))
        return replace(self, imported=self.imported.replace(failure=failure))

    def as_built(self, call: BoundCall) -> Function:
        """The module's function for a call."""
        name = next((pin.name for pin in self.pins if _pin_fits(pin, call)), call.function.name)
        built = self.compiled.functions if self.compiled else ()
        return next((each for each in built if each.name == name), call.function)


def import_stock(pair: Pair, draft: Draft) -> Flow[Build]:
    start = Build(draft, pair.program.model, (), Imported())
    build = yield from _import(pair, start, Route.STOCK)
    return replace(
        build, model=build.imported.saved or start.model, functions=build.imported.functions
    )


def compile_for(pair: Pair, build: Build, aim: Aim, device: Device | None) -> Flow[Build]:
    architecture = yield from settle_architecture(pair, build.draft, aim, device)
    if failure := architecture.failure:
        return replace(build, draft=architecture.draft, compiled=Compiled(failure=failure))
    imported, flags = build.imported, architecture.flags
    call: dict[str, Any] = {
        "software": pair.compiler,
        "source": imported.name,
        "files": pair.target.files | pair.program.files | {imported.name: imported.digest},
        "on": tuple(pair.target.compile_on.items()),
    }

    def task_for(request: Request, label: str) -> TaskSpec:
        task = pair.task(request, label, pair.compiler_needs)
        return replace(task, memory=_COMPILER_BYTES + 12 * imported.size)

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
    done: Done[Compiled] = yield task_for(request, build.draft.label)
    draft = architecture.draft.after(done).noting(compile=done.answer.cost)
    if done.answer.failure and done.answer.failure.outcome is Outcome.CRASH:
        again = yield task_for(ReproduceRequest(**call, flags=flags), build.draft.label)
        draft = draft.keeping(again.answer.files)
    conversions = [
        each for each in type_conversions(flags).items() if each[0] in imported.element_types
    ]
    if pair.target.stock:  # The user's own flags decide, and nothing is converted to fit.
        functions = tuple(each.replace(defect="") for each in done.answer.functions)
        draft = draft.noting(artifact=done.answer.digest or None)
        compiled = done.answer.replace(functions=functions)
        return replace(
            build, draft=draft, functions=functions or build.functions, compiled=compiled
        )
    if not done.answer.failure:
        draft = draft.noting(*_demotion_warnings(conversions), artifact=done.answer.digest)
    elif done.answer.failure.is_programs and (doubt := architecture.doubt):
        failure = done.answer.failure.replace(message=f"{doubt}\n{done.answer.failure.message}")
        done = replace(done, answer=done.answer.replace(failure=failure))
    functions = build.functions or done.answer.functions
    return replace(
        build,
        draft=draft,
        functions=functions,
        compiled=done.answer,
        conversions=tuple(conversions),
    )


def _shared_input_flags(
    pair: Pair, source: Imported, flags: Sequence[str]
) -> tuple[str, ...] | None:
    """The input phase's flags, if another target has the same: alone, two calls only cost more."""
    early = input_phase_flags(flags)
    if early is None or source.size > _LARGEST_SHARED or "phases" in pair.program.keep_ir:
        return None
    peers = (t for t in pair.job.targets_of(pair.program) if t.toolchain == pair.target.toolchain)
    alike = (t for t in peers if input_phase_flags(pair.aim_at(t).compiler_flags(None)) == early)
    return early if len(list(islice(alike, 2))) == 2 else None


def has_fallback(pair: Pair, build: Build) -> bool:
    """Only the tools' own refusals are worth another route: a limit would be met again."""
    refused = build.failure and build.failure.outcome in (Outcome.ERROR, Outcome.CRASH)
    return bool(refused and build.functions and pair.frontend.fallbacks)


def try_fallbacks(
    pair: Pair, stock: Build, calls: Sequence[BoundCall], aim: Aim | None, device: Device | None
) -> Flow[Build]:
    """The first route that works for these calls; else the stock one, with what the others said."""
    assert stock.failure
    pins, draft = _pins_of(calls), stock.draft
    is_dynamic = any(
        a.type is None or not a.type.is_static for c in calls for a in c.function.inputs
    )
    said = [stock.failure.message]
    first = f"The stock route failed at {stock.step}: {stock.failure.message}"
    yield Note(
        draft.position, draft.case.name if draft.case else None, draft.label, first, draft.task_ids
    )
    for route in pair.frontend.fallbacks:
        if route is Route.PINNED and not is_dynamic:
            continue
        build = yield from _import(
            pair, replace(stock, draft=draft, compiled=None, pins=pins), route
        )
        if aim and not build.failure:
            build = yield from compile_for(pair, build, aim, device)
        if not build.failure:
            shapes = "+".join(str(type) for pin in pins for type in pin.inputs)
            warning = (
                f"The stock route failed at {stock.step}, so the {route} route was taken: "
                "the module serves only the shapes that it was made for."
            )
            variant = shorten(shapes, 80) if is_dynamic else None
            return replace(build, draft=build.draft.noting(warning, variant=variant))
        if not build.failure.is_programs:  # The route might have worked, so there is no verdict.
            return build.failing(f"{build.failure.message}\n{first}")
        draft = draft.but(task_ids=build.draft.task_ids)
        said.append(f"The {route} route failed too: {build.failure.message.partition(chr(10))[0]}")
    return replace(stock, draft=draft).failing("\n".join(said))


def _import(pair: Pair, build: Build, route: Route) -> Flow[Build]:
    request = ImportRequest(
        software=pair.toolchain | pair.framework,
        model=build.model,
        route=route,
        pins=build.pins,
        as_text=pair.job.import_only and pair.frontend.name == "mlir",
        keep_dialect="framework" in pair.program.keep_ir,
    )
    done: Done[Imported] = yield pair.task(request, pair.program.name)
    imported = done.answer
    draft = build.draft.after(done).noting(route=imported.route or None)
    if imported.digest and "input" in pair.program.keep_ir:
        draft = draft.keeping({f"input/{imported.name}": imported.digest})
    return replace(build, draft=draft, imported=imported)


def _pins_of(calls: Sequence[BoundCall]) -> tuple[Pin, ...]:
    """A function keeps its name for the first shapes that it is called with."""
    pins: list[Pin] = []
    for call in calls:
        if not any(_pin_fits(pin, call) for pin in pins):
            function = call.function.name
            earlier = sum(pin.function == function for pin in pins)
            name = f"{function}__{earlier + 1}" if earlier else function
            pins.append(
                Pin(name=name, function=function, inputs=tuple(t.type for t in call.inputs))
            )
    return tuple(pins)


def _pin_fits(pin: Pin, call: BoundCall) -> bool:
    return (pin.function, pin.inputs) == (call.function.name, tuple(t.type for t in call.inputs))


def _demotion_warnings(conversions: Sequence[tuple[str, str]]) -> Iterator[str]:
    for old, new in conversions:
        if int(new.lstrip("bfi")) < int(old.lstrip("bfi")):
            flag = f"--iree-input-demote-{old}-to-{new}=false"
            yield f"{old} was demoted to {new}, which loses precision. {flag} would keep it."
