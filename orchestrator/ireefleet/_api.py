"""Where each name of `ireefleet.__all__` comes from."""

from ireefleet.fleet import Fleet, JobHandle, WaitTimeoutError
from ireefleet_jobs.devices import Device, Node
from ireefleet_jobs.errors import (
    FleetError,
    NotFoundError,
    RequestError,
    SpecError,
    UnavailableError,
)
from ireefleet_jobs.outcomes import Outcome, Step
from ireefleet_jobs.report import (
    ArtifactRecord,
    AttemptLog,
    JobState,
    JobSummary,
    Output,
    Progress,
    Report,
    Result,
    Timing,
)
from ireefleet_jobs.spec import Benchmark, Call, Case, JobSpec, Limits, Program, Random, Target
