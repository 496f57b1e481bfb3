"""Choose the software with which a program goes to a target."""

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import Needs, toolchain_software
from ireefleet_jobs.planning.flow import FindSites, Flow, FoundSites
from ireefleet_jobs.planning.program_on_target import ProgramOnTarget
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget
from ireefleet_jobs.spec.frontends import FRONTENDS


def choose_software(
    job: Job, program: JobProgram, target: JobTarget
) -> Flow[ProgramOnTarget | tuple[Step, Failure]]:
    """The software to use: what most nodes have, or else a toolchain for them to install.

    If no node can do one of the steps, it gives that step and what is lacking.
    """
    frontend, toolchain = program.model.frontend, toolchain_software(target.toolchain)
    searches = {Step.IMPORT: Needs(software=((frontend, ""),))}
    if target.compile_on:
        searches[Step.COMPILE] = Needs(on=tuple(target.compile_on.items()))
    found: list[FoundSites] = []
    for step, needs in searches.items():
        found.append((yield FindSites(needs, program.limits.device_timeout)))
        if lack := found[-1].lack:
            return step, lack
    usual = [each.usual_software(toolchain) for each in found]
    framework = {frontend: usual[0][frontend]}
    if target.build:
        importer = {name: usual[0][name] for name in usual[0] if name not in FRONTENDS}
        return ProgramOnTarget(
            job, program, target, importer, framework, {}, target.whole_toolchain
        )
    if target.wheels or not all(toolchain in software for software in usual):
        return ProgramOnTarget(job, program, target, {}, framework, {}, target.whole_toolchain)
    builds = [{toolchain: software[toolchain]} for software in usual]
    return ProgramOnTarget(job, program, target, builds[0], framework, builds[-1])
