"""What IREE's command-line tools cannot do, and where a case that needs it goes.

They run the modules of a build folder, and all modules on a board or an emulator.
"""

from collections.abc import Sequence

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.inventory import Needs
from ireefleet_jobs.iree.toolchains import RUN_TOOL
from ireefleet_jobs.planning.flow import FindSites, Flow, FoundSites
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.protocol.calls import BoundCall


def needs_for(
    pair: ProgramOnTarget, calls: Sequence[BoundCall], needs: Needs
) -> Flow[Needs | Failure]:
    """The needs, narrowed to the devices that can make these calls; or why there is none."""
    if not (what := _beyond_the_tools(calls)):
        return _with_runner(needs) if _fits_any_cpu(needs) else needs
    if pair.target.build:
        return _refusal(what, "a build folder's modules", "Use a release, or register wheels.")
    found: FoundSites = yield FindSites(needs, timeout=0)
    if found.sites and all(device.is_attached for device in found.devices):
        where = f"modules on {found.devices[0].id}"
        return _refusal(what, where, "Run it on a machine that is a node itself.")
    return _with_runner(needs)


def _with_runner(needs: Needs) -> Needs:
    return needs.replace(on=(*needs.on, ("via", "runner")))


def _fits_any_cpu(needs: Needs) -> bool:
    """A module with no kernels does, and should not stray to a board that nobody asked for."""
    code = needs.code
    return bool(code and code.kind == "cpu" and not (code.machine or needs.on or needs.device_id))


def _beyond_the_tools(calls: Sequence[BoundCall]) -> str:
    if len(calls) > 1:
        return "keep state across calls, and this case makes several"
    if any(call.function.assertions for call in calls):
        return "evaluate a module's own assertions (check.expect_*)"
    return ""


def _refusal(what: str, where: str, advice: str) -> Failure:
    message = f"It was not run: {RUN_TOOL}, which runs {where}, cannot {what}. {advice}"
    return Failure.of(Fault.UNSUPPORTED, message, f"{RUN_TOOL} cannot {what}")
