"""What a client asks of a fleet: a job with its files, or a job made from stored ones."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, StrictBool

from ireefleet_jobs.base.value import CheckedDigest, Value
from ireefleet_jobs.spec.fields import Many, Name, Spec
from ireefleet_jobs.spec.job_spec import Benchmark, JobSpec, version_as_text
from ireefleet_jobs.spec.labels import Labels


class WorkflowRequest(Spec):
    """A workflow to run, such as `{"kind": "bisect", "settings": {"good": …, "bad": …}}`."""

    kind: Name
    settings: dict[str, Any] = {}


class Submission(Value):
    """A spec that stands alone: every path in it is a key of `files`, or a folder of keys."""

    spec: JobSpec = Field(default_factory=lambda: JobSpec(program=()))
    """A workflow that starts from earlier results needs none."""
    files: dict[str, CheckedDigest] = {}
    origin: str = ""
    """The file or folder that the job is named after, where nobody stated a name."""
    selection: str = ""
    """The expression that picked its cases, if it has only some of its sources'."""
    for_bundle: bool = False
    """Do all that needs no device, so that a bundle can carry the job to one."""
    workflow: WorkflowRequest | None = None
    """What to do with the spec, in place of running it once."""


class JobComparison(Spec):
    """Two jobs to time against each other, and the settings to replace in their benchmarks."""

    before: Name
    after: Name
    benchmark: Benchmark = Field(default_factory=Benchmark)
    only_doubtful: StrictBool = False
    """Leave out the cases that their recorded times already settle."""


class Resubmission(Spec):
    """What to change in a stored job that is to run again."""

    toolchain: Annotated[Name, BeforeValidator(version_as_text)] | None = None
    targets: Many[Name] = ()
    """In place of its own. Each is the name of one of those, or else DEVICE[:ARCH]."""
    name: Name | None = None
    labels: Labels = {}
