"""What a bundle holds besides its code, and the report that it writes."""

from ireefleet_jobs.health import DeviceStatus
from ireefleet_jobs.job import Job
from ireefleet_jobs.outcomes import Step
from ireefleet_jobs.report import AttemptLog, Report, Span
from ireefleet_jobs.value import Value

HOME, KNOWN_GOOD, MANIFEST = "home", "known-good", "job.json"
"""Its home has a store in whose cache lies all the work that was done beforehand."""


class Manifest(Value):
    job: Job
    software: dict[str, str]
    cpu_features: frozenset[str]


class BundleReport(Report):
    """A job's report, with what one would else ask its store for, which is gone by then."""

    devices: list[DeviceStatus] = []
    timeline: list[Span] = []
    attempts: list[AttemptLog] = []
    """Those that did not end well."""


def skipping(job: Job, pairs: set[tuple[str, str]]) -> Job:
    """With these programs left out on these targets. Their results say `skipped`."""
    programs = []
    for program in job.programs:
        skipped = (target.name for target in job.targets if (program.name, target.name) in pairs)
        programs.append(program.replace(skip=program.skip | dict.fromkeys(skipped, Step.COMPILE)))
    return job.replace(programs=tuple(programs))
