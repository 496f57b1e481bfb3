"""Where the flow of one program on one target starts: is there anything to do, and with what."""

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Outcome, Step
from ireefleet_jobs.planning.choosing_software import choose_software
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.pipeline import Pipeline
from ireefleet_jobs.planning.ranking import ranked
from ireefleet_jobs.planning.verdicts import PendingResult
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.steps.install import InstallRequest
from ireefleet_jobs.protocol.tasks import FinishedTask
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget


def plan_pair(
    job: Job, indices: tuple[int, int], program: JobProgram, target: JobTarget
) -> Flow[None]:
    pending = PendingResult.of(indices, program, target)
    flow = _start(job.for_program(program), pending)
    return ranked(flow, program, target) if job.is_compared(program, target) else flow


def _start(job: Job, pending: PendingResult) -> Flow[None]:
    program = pending.program
    if program.skip.get(pending.target.name) is Step.COMPILE:
        for each in pending.per_result(job, ()):
            yield each.verdict(Step.COMPILE, Outcome.SKIPPED)
    elif program.problem:
        yield from _end(job, pending, Step.IMPORT, Failure.of(Fault.BAD_SOURCE, program.problem))
    elif isinstance(pair := (yield from choose_software(job, program, pending.target)), tuple):
        yield from _end(job, pending, *pair)
    else:
        if pair.on_demand:
            label = f"IREE {pair.on_demand.name}"
            done: FinishedTask[Answer] = yield pair.task(InstallRequest(software={}), label)
            if done.answer.failure:
                yield from _end(job, pending.after(done), Step.INSTALL, done.answer.failure)
                return
        if pair.frontend.extra:
            pending = pending.based_on(pair.framework[pair.frontend.name])
        if pair.target.build and pair.frontend.extra:
            installed = ", ".join(pair.toolchain).replace("iree", "IREE")
            pending = pending.noting(
                f"It was imported by the installed {installed}: a build folder has no importers."
            )
        yield from Pipeline(pair).run(pending)


def _end(job: Job, pending: PendingResult, step: Step, failure: Failure) -> Flow[None]:
    for each in pending.per_result(job, ()):
        yield each.failed(step, failure)
