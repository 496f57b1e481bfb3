"""From a case as it is written to its calls, with every tensor checked."""

import re
from typing import Any

from ireefleet_jobs.base.errors import SpecError, at, forgiving
from ireefleet_jobs.iree.run_flags import RunFlags
from ireefleet_jobs.resolve.job import (
    JobCall,
    JobCase,
)
from ireefleet_jobs.resolve.uploads import Uploads
from ireefleet_jobs.spec.job_spec import Call, Case, Program, Random
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.sources import GivenTensor, GivenTensors, drawn
from ireefleet_jobs.tensors.spelling import read_archive, read_tensor
from ireefleet_jobs.tensors.types import TensorType


def resolve_case(uploads: Uploads, case: Case, program: Program) -> JobCase:
    if case.calls and (case.function or case.inputs is not None or case.expect is not None):
        raise SpecError("move function, inputs and expect into one of the calls.", ("calls",))
    calls, thresholds = [], None
    with forgiving(program.keep_going) as problems:
        for index, call in enumerate(() if case.problem else case.calls or (case,)):
            with at(*(("calls", index) if case.calls else ())):
                calls.append(_call(uploads, call))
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
        ),
        benchmark=case.benchmark if states_benchmark else program.benchmark,
        xfail=case.xfail,
    )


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
    tensors: dict[Any, GivenTensor] = {}
    for position, (key, value) in enumerate(given.items() if by_name else enumerate(given)):
        with at(key):
            if isinstance(value, Random):
                seed = position if value.seed is None else value.seed
                tensors[key] = drawn(TensorType.parse(value.random), seed, value.low, value.high)
            else:
                tensors[key] = read_tensor(value, uploads.find)
    return tensors if by_name else tuple(tensors.values())
