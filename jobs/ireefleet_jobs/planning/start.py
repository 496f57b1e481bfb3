"""Where the flow of one program on one target starts: is there anything to do, and with what."""

from ireefleet_jobs.answers import Answer
from ireefleet_jobs.devices import Needs, toolchain_software
from ireefleet_jobs.faults import Failure, Fault
from ireefleet_jobs.job import Job, JobProgram, JobTarget
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.planning.flow import Find, Flow, Found
from ireefleet_jobs.planning.pair import Pair
from ireefleet_jobs.planning.pipeline import Pipeline
from ireefleet_jobs.planning.ranking import ranked
from ireefleet_jobs.planning.verdicts import Draft
from ireefleet_jobs.tasks import Done, InstallRequest
from ireefleet_jobs.toolchains import Toolchain


def plan_pair(
    job: Job, indices: tuple[int, int], program: JobProgram, target: JobTarget
) -> Flow[None]:
    draft = Draft.of(indices, program, target)
    flow = _start(job.for_program(program), draft)
    return ranked(flow, program, target) if job.has_rivals(program, target) else flow


def _start(job: Job, draft: Draft) -> Flow[None]:
    program = draft.program
    if program.skip.get(draft.target.name) is Step.COMPILE:
        for each in draft.per_result(job, ()):
            yield each.verdict(Step.COMPILE, Outcome.SKIPPED)
    elif program.problem:
        yield from _end(job, draft, Step.IMPORT, Failure.of(Fault.REFUSED, program.problem))
    elif pair := (yield from _equip(job, draft)):
        if pair.on_demand:
            label = f"IREE {pair.on_demand.name}"
            done: Done[Answer] = yield pair.task(InstallRequest(software={}), label)
            if done.answer.failure:
                yield from _end(job, draft.after(done), Step.INSTALL, done.answer.failure)
                return
        yield from Pipeline(pair).run(draft)


def _equip(job: Job, draft: Draft) -> Flow[Pair | None]:
    """The software to use: what most nodes have, or else a toolchain for them to install."""
    program, target = draft.program, draft.target
    frontend, toolchain = program.model.frontend, toolchain_software(target.toolchain)
    searches = {Step.IMPORT: Needs(software=((frontend, ""),))}
    if target.compile_on:
        searches[Step.COMPILE] = Needs(on=tuple(target.compile_on.items()))
    found: list[Found] = []
    for step, needs in searches.items():
        found.append((yield Find(needs, program.limits.device_timeout)))
        if lack := found[-1].lack:
            yield from _end(job, draft, step, lack)
            return None
    usual = [each.usual_software(toolchain) for each in found]
    framework = {frontend: usual[0][frontend]}
    if target.wheels or not all(toolchain in software for software in usual):
        on_demand = Toolchain(name=target.toolchain, wheels=target.wheels)
        return Pair(job, program, target, {}, framework, {}, on_demand)
    builds = [{toolchain: software[toolchain]} for software in usual]
    return Pair(job, program, target, builds[0], framework, builds[-1])


def _end(job: Job, draft: Draft, step: Step, failure: Failure) -> Flow[None]:
    for each in draft.per_result(job, ()):
        yield each.failed(step, failure)
