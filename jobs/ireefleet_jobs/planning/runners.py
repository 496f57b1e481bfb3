"""Which cases need our own runner, since IREE's command-line tools cannot make their calls.

Those tools run a build folder's modules, and all modules on a board or an emulator.
"""

from collections.abc import Sequence

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.iree.toolchains import RUN_TOOL
from ireefleet_jobs.planning.context import BuildContext
from ireefleet_jobs.planning.flow import FindPlacements, Flow, FoundPlacements
from ireefleet_jobs.protocol.building import Compiled
from ireefleet_jobs.protocol.calls import BoundCall

_GENERATE = "keep a cache between calls, which generating text needs"
_KEEP_STATE = "keep state across calls, and this case makes several"
_ASSERT = "evaluate a module's own assertions (check.expect_*)"


def refusal_of_every_case(context: BuildContext) -> Flow[Failure | None]:
    """Say why none of a program's cases can run on its target, if that shows without a module."""
    program, job = context.program, context.job
    if not (context.target.run and program.cases) or job.import_only or job.bundling:
        return None
    if not (program.model.generator or all(len(case.calls) > 1 for case in program.cases)):
        return None
    what = _GENERATE if program.model.generator else _KEEP_STATE
    return (yield from _lack_of_a_runner(context, what, context.needs_of(Compiled())))


def needs_for(
    context: BuildContext, calls: Sequence[BoundCall], needs: Needs
) -> Flow[Needs | Failure]:
    """Narrow the needs to the devices that can make these calls, or say why there is none."""
    if not (what := _beyond_the_tools(context, calls)):
        return _with_runner(needs) if _fits_any_cpu(needs) else needs
    return (yield from _lack_of_a_runner(context, what, needs)) or _with_runner(needs)


def _beyond_the_tools(context: BuildContext, calls: Sequence[BoundCall]) -> str:
    if context.program.model.generator:
        return _GENERATE
    if len(calls) > 1:
        return _KEEP_STATE
    return _ASSERT if any(call.function.assertions for call in calls) else ""


def _lack_of_a_runner(context: BuildContext, what: str, needs: Needs) -> Flow[Failure | None]:
    if context.target.build:
        return _refusal(what, "a build folder's modules", "Use a release, or register wheels.")
    found: FoundPlacements = yield FindPlacements(needs, timeout=0)
    if found.placements and all(device.is_attached for device in found.devices):
        where = f"modules on {found.devices[0].id}"
        return _refusal(what, where, "Run it on a machine that is a node itself.")
    return None


def _with_runner(needs: Needs) -> Needs:
    return needs.replace(on=(*needs.on, ("via", "runner")))


def _fits_any_cpu(needs: Needs) -> bool:
    """A module with no kernels does, and should not stray to a board that nobody asked for."""
    code = needs.code
    return bool(code and code.kind == "cpu" and not (code.machine or needs.on or needs.device_id))


def _refusal(what: str, where: str, advice: str) -> Failure:
    message = f"It was not run: {RUN_TOOL}, which runs {where}, cannot {what}. {advice}"
    return Failure.of(Fault.UNSUPPORTED, message, f"{RUN_TOOL} cannot {what}")
