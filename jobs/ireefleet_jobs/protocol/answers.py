"""What a node answers, for each step."""

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.devices.inventory import CodeTarget, KnownArch
from ireefleet_jobs.resolve.job import Files, Model, Parameters
from ireefleet_jobs.results.report import CompileCost, Output, Timing
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_jobs.tensors.sources import StoredTensor


class Answer(Value):
    """The other fields of an answer keep their defaults when it has a failure."""

    failure: Failure | None = None
    warnings: tuple[str, ...] = ()
    files: Files = {}
    """Artifacts worth fetching, such as intermediate IR. A failure may have them too."""
    is_flaky: bool = False
    """It failed in a process that had run other work, and then passed in a fresh one."""


class Imported(Answer):
    functions: tuple[Function, ...] = ()
    element_types: frozenset[str] = frozenset()
    """Of every value in the module, to tell whether a demotion touches it."""
    name: str = ""
    digest: Digest = ""
    """The compiler's input, or the ready module."""
    size: int = 0
    saved: Model | None = None
    """The one copy of a model built by code, which may draw other weights each time it runs."""
    code: tuple[CodeTarget, ...] = ()
    route: str = ""
    """What the frontend did, in words."""
    parameters: tuple[Parameters, ...] = ()


class Referenced(Answer):
    outputs: tuple[tuple[StoredTensor, ...], ...] = ()
    """For each call."""


class Probed(Answer):
    known: KnownArch | None = None


class Lowered(Answer):
    digest: Digest = ""
    cost: CompileCost | None = None


class Compiled(Answer):
    digest: Digest = ""
    functions: tuple[Function, ...] = ()
    code: tuple[CodeTarget, ...] = ()
    cost: CompileCost | None = None


class Verified(Answer):
    compared: bool = False
    outputs: tuple[Output, ...] = ()


class Compared(Answer):
    camps: tuple[tuple[int, ...], ...] = ()
    """The indices of the runs, in groups that agree."""
    difference: str = ""
    """Between the first two camps."""


class Checked(Answer):
    not_run: str = ""
    """Why the suite could not be compiled, which is no fault of the device."""


class Timed(Answer):
    """Of one entry."""

    timing: Timing | None = None


class Benchmarked(Answer):
    entries: tuple[Timed, ...] = ()
