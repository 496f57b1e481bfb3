"""A job as users write it: in TOML, in JSON and in Python alike. See docs/job-file.md."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    SerializeAsAny,
    StrictBool,
    StrictInt,
    model_validator,
)

from ireefleet_jobs.base.errors import SpecError, at, suggest
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.text import shorten
from ireefleet_jobs.base.units import parse_share
from ireefleet_jobs.base.value import OMITTED_IF_EMPTY, CheckedDigest, Value
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.iree.spellings import OTHER_DEVICE_NAMES
from ireefleet_jobs.spec.fields import (
    Duration,
    FilePath,
    Flags,
    Many,
    Name,
    NestedError,
    Priority,
    Selector,
    Size,
    Spec,
    Tolerated,
    Words,
    lowered,
    path_as_text,
)
from ireefleet_jobs.spec.frontends import FRONTENDS
from ireefleet_jobs.spec.labels import Labels
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.types import as_array

_IMPORT_TYPES = {"v1": "v1", "signature_def": "v1", "v2": "v2", "object_graph": "v2"}
_LISTABLE_STEPS = ("import", "reference", "compile", "verify", "benchmark")


def _device(kind: str) -> str:
    if kind not in BACKENDS and kind not in OTHER_DEVICE_NAMES:
        raise ValueError(f"unknown device '{kind}'. {suggest(kind, BACKENDS)}")
    return kind


def _frontend(name: str) -> str:
    if name not in FRONTENDS:
        raise ValueError(f"unknown frontend '{name}'. {suggest(name, FRONTENDS)}")
    return name


def _import_type(word: str) -> str:
    name = word.replace("-", "_").removeprefix("savedmodel_")
    if name not in _IMPORT_TYPES:
        raise ValueError(f"unknown import type '{word}'. {suggest(word, _IMPORT_TYPES)}")
    return _IMPORT_TYPES[name]


def _listable_step(value: object) -> object:
    word = "verify" if (word := lowered(value)) == "run" else word
    if word not in _LISTABLE_STEPS:
        raise ValueError(f"{value!r} is not a step. {suggest(str(word), _LISTABLE_STEPS)}")
    return Step(str(word))


def _as_axes(value: object) -> object:
    is_flat = isinstance(value, list | tuple) and value and all(isinstance(v, str) for v in value)
    return [value] if is_flat else value


def _version_as_text(value: object) -> object:
    if isinstance(value, float):
        raise ValueError(f'write a version in quotes, as in "3.10.0". As a number, it is {value}.')
    return value.strip() if isinstance(value, str) else value


ExpectedFailures = dict[str, Annotated[Step, BeforeValidator(_listable_step)]]
Skips = dict[str, Annotated[Literal[Step.COMPILE, Step.VERIFY], BeforeValidator(_listable_step)]]


SETTINGS_OF_A_JOB_OR_PROGRAM = ("priority", "cache", "import_only", "keep_outputs")
"""A job's value holds for each program that does not state its own."""


class Random(Spec):
    """A tensor of seeded uniform values in `[low, high)`."""

    random: str
    low: float | None = None
    high: float | None = None
    seed: Annotated[StrictInt, Field(ge=0)] | None = None


class Formula(Spec):
    """A tensor of `coeff * numpy.random.rand() + offset`, after `numpy.random.seed(seed)`."""

    formula: str
    coeff: float = 1
    offset: float = 0
    seed: Annotated[StrictInt, Field(ge=0, lt=1 << 32)] = 0
    skip: Annotated[StrictInt, Field(ge=0, le=1 << 28)] = 0
    """How many numbers to draw and drop first."""


def _tensor(value: object) -> object:
    if isinstance(value, str) and value.endswith("=random"):
        return Random(random=value.removesuffix("=random"))
    if isinstance(value, str | Random | Formula):
        return value
    if isinstance(value, Mapping):
        kind = Formula if "formula" in value else Random
        return kind.of({str(key): each for key, each in value.items()})
    if isinstance(value, np.ndarray | np.generic):
        return value
    if hasattr(value, "__array__"):
        return as_array(value)
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if isinstance(value, os.PathLike):
        return f"@{os.fspath(value)}"
    raise ValueError(f'{shorten(repr(value), 40)} is not a tensor. Write it like "3xf32=1 2 3".')


def _tensors(values: Any) -> object:
    by_name = isinstance(values, Mapping) and "random" not in values
    if values is None:
        return None
    if not by_name and not isinstance(values, list | tuple):
        values = [values]
    tensors = {}
    try:
        for key, value in values.items() if by_name else enumerate(values):
            with at(key):
                tensors[key] = _tensor(value)
    except SpecError as error:
        raise NestedError(error) from None
    return tensors if by_name else tuple(tensors.values())


Tensors = Annotated[SerializeAsAny[Any], PlainValidator(_tensors)]
"""A list by position or a table by name, of spellings, `Random`s, paths or numpy arrays."""


class Accept(Spec):
    """What must hold of each output as a whole, in place of the elementwise rule."""

    cosine: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    psnr: Annotated[float, Field(gt=0, le=300)] | None = None
    outliers: (
        Annotated[float, Field(ge=0, lt=1), BeforeValidator(parse_share, float | str)] | None
    ) = None

    @model_validator(mode="after")
    def _require_one(self) -> "Accept":
        if all(limit is None for _, limit in self):
            raise ValueError(f"state at least one of {', '.join(Accept.model_fields)}.")
        return self


class Reference(Spec):
    """What gives the right outputs: a function of numpy arrays, or another target."""

    function: Annotated[str, BeforeValidator(path_as_text)] | None = None
    """As `file.py:name`."""
    target: Name | None = None

    @model_validator(mode="after")
    def _require_one(self) -> "Reference":
        if (self.function is None) == (self.target is None):
            raise ValueError('write it like "ref.py:function", or like { target = "cpu" }.')
        return self


def _function_by_default(value: object) -> object:
    if callable(value):
        raise ValueError('a reference runs on a node, so name it in a file, as "ref.py:function".')
    return {"function": value} if isinstance(value, str | os.PathLike) else value


OptionalReference = Annotated[
    Reference | None, BeforeValidator(_function_by_default, Reference | str | None)
]


class Benchmark(Spec):
    time: Annotated[Duration, Field(le=3600)] = 1.0
    """How long to keep sampling."""
    samples: Annotated[StrictInt, Field(ge=6, le=1000)] = 10
    """The fewest samples to take, however long they last."""
    mode: Annotated[Literal["sync", "streamed"], BeforeValidator(lowered)] = "sync"
    threads: Annotated[StrictInt, Field(ge=1, le=1024)] | None = None
    threshold: Annotated[float, Field(gt=0, le=10), BeforeValidator(parse_share, float | str)] = (
        0.05
    )
    """The smallest difference that a comparison counts."""
    budget: Annotated[Annotated[Duration, Field(gt=0, le=3600)] | None, OMITTED_IF_EMPTY] = None
    """How long to go on sampling while a comparison has no verdict."""
    dispatches: StrictBool = False
    profile: StrictBool = False


def _switched(value: object) -> object:
    return {} if value is True else None if value is False else value


OptionalBenchmark = Annotated[Benchmark | None, BeforeValidator(_switched, Benchmark | bool | None)]


class Limits(Spec):
    compile_timeout: Annotated[Duration, Field(gt=0)] = 600.0
    run_timeout: Annotated[Duration, Field(gt=0)] = 60.0
    device_timeout: Duration | None = None
    memory: Annotated[Size, Field(ge=1 << 20)] = 8 << 30


class Target(Spec):
    name: Name | None = None
    device: Annotated[str, BeforeValidator(lowered), AfterValidator(_device)] = "cpu"
    arch: Annotated[Name, BeforeValidator(lowered)] | None = None
    flags: Flags = ()
    on: Selector = {}
    compile_on: Selector = {}
    spread: Annotated[Literal["any", "each-arch", "each-device"], BeforeValidator(lowered)] = "any"
    run: StrictBool = True
    emulate: StrictBool = False
    """Let qemu stand in where no real device fits."""
    toolchain: Annotated[Name, BeforeValidator(_version_as_text)] | None = None
    stock: StrictBool = False
    """Do as the stock tools would: no flags of ours, no converted inputs, their tolerances."""
    run_flags: Flags = ()
    sweep: Annotated[Many[Many[Flags]], BeforeValidator(_as_axes)] = ()
    """Lists of alternatives. Each combination of one from every list is a variant."""
    against: Name | None = None

    @property
    def label(self) -> str:
        return self.name or (f"{self.device}-{self.arch}" if self.arch else self.device)


class Call(Spec):
    function: Name | None = None
    inputs: Tensors = None
    expect: Tensors = None


class Case(Call):
    name: Name | None = None
    calls: Many[Call] = ()
    rtol: Tolerated | None = None
    atol: Tolerated | None = None
    accept: Accept | None = None
    reference: OptionalReference = None
    benchmark: OptionalBenchmark = None
    xfail: ExpectedFailures = {}
    run_flags: Flags | None = None
    """If given, even as an empty list, the tolerances are those of `iree-run-module`."""
    problem: str = ""
    """Why it could not be read. Its result is an error that says so."""
    reference_problem: str = ""
    """Why its expected outputs could not be had. Its result is an error that says so."""


class Program(Spec):
    source: Annotated[Any, BeforeValidator(path_as_text)]
    """A path, `file.py:Name` or `hf:ORG/NAME`; in Python also MLIR text or a live model."""
    origin: str = ""
    """Where the source was fetched from, for its results to record."""
    name: Name | None = None
    frontend: Annotated[str, BeforeValidator(lowered), AfterValidator(_frontend)] | None = None
    """What reads the source, where its suffix does not say."""
    flags: Flags = ()
    files: Many[FilePath] = ()
    parameters: dict[str, Many[FilePath]] = {}
    xfail: ExpectedFailures = {}
    skip: Skips = {}
    targets: Many[str] = ()
    against: Name | None = None
    keep_going: StrictBool = False
    """If it is malformed, give it an error as its result, and do not refuse the job."""
    problem: str = ""
    import_type: Annotated[str, BeforeValidator(lowered), AfterValidator(_import_type)] | None = (
        None
    )
    tags: Words = ()
    exported_names: Words = ()
    input_type: Annotated[Name, BeforeValidator(lowered)] | None = None
    keep_ir: Many[Annotated[Literal["framework", "input", "phases"], BeforeValidator(lowered)]] = ()
    rtol: Tolerated | None = None
    atol: Tolerated | None = None
    accept: Accept | None = None
    reference: OptionalReference = None
    benchmark: OptionalBenchmark = None
    golden_times: dict[str, Duration] = {}
    """By target, the longest that a call should take. A slower one gets a warning."""
    limits: Limits | None = None
    priority: Priority | None = None
    cache: StrictBool | None = None
    import_only: StrictBool | None = None
    keep_outputs: StrictBool | None = None
    case: Many[Case] = ()


class JobSpec(Spec):
    format: Literal[1] = 1
    name: Name | None = None
    labels: Labels = {}
    priority: Priority = 0
    cache: StrictBool = True
    import_only: StrictBool = False
    keep_outputs: StrictBool = False
    limits: Limits = Field(default_factory=Limits)
    target: Many[Target] = ()
    program: Many[Program]

    @property
    def has_baselines(self) -> bool:
        return any(t.against for t in self.target) or any(p.against for p in self.program)


class WorkflowRequest(Spec):
    """Such as `{"kind": "bisect", "settings": {"good": "3.11.0", "bad": "3.14.0"}}`."""

    kind: Name
    settings: dict[str, Any] = {}


class Submission(Value):
    """A spec that stands alone: every path in it is a key of `files`, or a folder of keys."""

    spec: JobSpec
    files: dict[str, CheckedDigest] = {}
    origin: str = ""
    """The file or folder that the job is named after, where nobody stated a name."""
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

    toolchain: Annotated[Name, BeforeValidator(_version_as_text)] | None = None
    targets: Many[Name] = ()
    """In place of its own. Each is the name of one of those, or else DEVICE[:ARCH]."""
    name: Name | None = None
    labels: Labels = {}
