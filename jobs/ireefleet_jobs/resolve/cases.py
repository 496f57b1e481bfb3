"""From a case as it is written to its calls, with every tensor checked."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from ireefleet_jobs.base.errors import SpecError, at, forgiving
from ireefleet_jobs.iree.run_flags import RunFlags
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import (
    InputTypes,
    JobCall,
    JobCase,
)
from ireefleet_jobs.resolve.references import resolve_reference
from ireefleet_jobs.resolve.uploads import Uploads
from ireefleet_jobs.spec.job_spec import Accept, Call, Case, Program
from ireefleet_jobs.spec.tensors import Formula, Random
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.metrics import Metrics
from ireefleet_jobs.tensors.sources import (
    BareNumber,
    FormulaTensor,
    GivenTensor,
    GivenTensors,
    IgnoredOutput,
    drawn,
)
from ireefleet_jobs.tensors.spelling import TensorReader, read_archive
from ireefleet_jobs.tensors.types import TensorType


def resolve_accept(accept: Accept | None) -> Metrics | None:
    return Metrics(**accept.model_dump()) if accept else None


def resolve_case(context: ResolveContext, case: Case, program: Program) -> JobCase:
    if case.calls and (case.function or case.inputs is not None or case.expect is not None):
        raise SpecError("move function, inputs and expect into one of the calls.", ("calls",))
    calls, thresholds, reference = list[JobCall](), None, None
    with forgiving(program.keep_going) as problems:
        calls += resolve_calls(context.uploads, case)
        if not program.problem:
            reference = resolve_reference(context, case.reference or program.reference, program)
        if case.run_flags is not None:
            with at("run_flags"):
                thresholds = RunFlags.parse(case.run_flags, of_a_case=True).thresholds
    states_benchmark = "benchmark" in case.model_fields_set
    return JobCase(
        name=case.name,
        calls=tuple(calls) or (JobCall(function=case.function),),
        problem=case.problem or "".join(problems),
        tolerance=Tolerance(
            rtol=program.rtol if case.rtol is None else case.rtol,
            atol=program.atol if case.atol is None else case.atol,
            thresholds=thresholds,
            accept=resolve_accept(case.accept or program.accept),
            nan_fails=not case.equal_nan,
        ),
        reference=reference,
        reference_problem=case.reference_problem,
        benchmark=case.benchmark if states_benchmark else program.benchmark,
        xfail=case.xfail,
    )


def resolve_calls(uploads: Uploads, case: Case) -> Iterator[JobCall]:
    for index, call in enumerate(() if case.problem else case.calls or (case,)):
        with at(*(("calls", index) if case.calls else ())):
            resolved = _call(uploads, call)
        yield resolved


def stated_input_types(program: Program) -> list[InputTypes]:
    """Read a program's `input_types`."""
    found: list[InputTypes] = []
    for index, types in enumerate(program.input_types):
        with at("input_types", index):
            if isinstance(types, dict):
                found.append({name: _static_type(types[name]) for name in sorted(types)})
            else:
                found.append(tuple(map(_static_type, types)))
    return found


def _static_type(written: str) -> TensorType:
    return TensorType.parse(written).within_limits()


def input_types_of(
    calls: Iterable[JobCall], stated: Iterable[InputTypes] = ()
) -> tuple[InputTypes, ...]:
    """Each different set of types that is stated, or that the calls pass."""
    found = {repr(types): types for types in stated}
    for inputs in (call.inputs for call in calls):
        if isinstance(inputs, dict):
            by_name = {name: _type_of(each) for name, each in sorted(inputs.items())}
            found.setdefault(repr(by_name), by_name)
        elif inputs is not None:
            found.setdefault(repr(in_order := tuple(map(_type_of, inputs))), in_order)
    return tuple(found.values())


def _type_of(tensor: GivenTensor) -> TensorType:
    if isinstance(tensor, BareNumber | IgnoredOutput):
        raise ValueError('the inputs give this model its types, so each needs one, as in "f32=2".')
    return tensor.type


def _call(uploads: Uploads, call: Call) -> JobCall:
    with at("inputs"):
        inputs = _tensors(uploads, call.inputs)
    with at("expect"):
        expect = _tensors(uploads, call.expect)
    return JobCall(function=call.function, inputs=inputs, expect=expect)


def _tensors(uploads: Uploads, given: Any) -> GivenTensors | None:
    if given is None:
        return None
    by_name = isinstance(given, dict)
    if not by_name and len(given) == 1 and isinstance(given[0], str):
        archive = read_archive(given[0], uploads.find) or {}
        if len(archive) > 1:
            positional = all(re.fullmatch(r"arr_\d+", name) for name in archive)
            return tuple(archive.values()) if positional else dict(archive)
    items = list(given.items() if by_name else enumerate(given))
    reader = TensorReader((value for _, value in items if isinstance(value, str)), uploads.find)
    tensors: list[GivenTensor] = []
    for position, (key, value) in enumerate(items):
        with at(key):
            tensors += reader.read(value) if isinstance(value, str) else [_drawn(value, position)]
            if by_name and len(tensors) > position + 1:
                raise ValueError("a name stands for one tensor. Give the tensors as a list.")
    return dict(zip(given, tensors, strict=True)) if by_name else tuple(tensors)


def _drawn(value: Random | Formula, position: int) -> GivenTensor:
    if isinstance(value, Formula):
        type = TensorType.parse(value.formula).within_limits()
        return FormulaTensor(type=type, **value.model_dump(exclude={"formula"}))
    seed = position if value.seed is None else value.seed
    return drawn(TensorType.parse(value.random), seed, value.low, value.high)
