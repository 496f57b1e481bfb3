"""What a bundle holds besides its code."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.resolve.job import Job

HOME, KNOWN_GOOD, MANIFEST = "home", "known-good", "job.json"
"""Its home has a store in whose cache lies all the work that was done beforehand."""


class Manifest(Value):
    job: Job
    software: dict[str, str]
    cpu_features: frozenset[str]


def skipping(job: Job, pairs: set[tuple[str, str]]) -> Job:
    """Leave these programs out on these targets, so that their results say `skipped`."""
    programs = []
    for program in job.programs:
        skipped = (target.name for target in job.targets if (program.name, target.name) in pairs)
        programs.append(program.replace(skip=program.skip | dict.fromkeys(skipped, Step.COMPILE)))
    return job.replace(programs=tuple(programs))
