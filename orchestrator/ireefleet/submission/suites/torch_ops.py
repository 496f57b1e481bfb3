"""A case of the suite `torch_ops`, which one JSON file describes."""

import json
import math
import os
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import Field

from ireefleet.submission.downloads import Download
from ireefleet_jobs.base.errors import SpecError, at
from ireefleet_jobs.base.text import decode_text
from ireefleet_jobs.spec.fields import Many, Name, Spec, Tolerated
from ireefleet_jobs.spec.job_spec import Benchmark, Case
from ireefleet_jobs.spec.jobfile import MAX_TEXT
from ireefleet_jobs.spec.tensors import Formula
from ireefleet_jobs.tensors.types import TensorType, dtype_named

DESCRIPTION = "run_module_io.json"


class _Formula(Spec):
    shape: Many[Annotated[int, Field(ge=0)]]
    dtype: str = "float32"
    coeff: float = 1
    offset: float = 0


class _Argument(Spec):
    Formula: _Formula


class _File(Spec):
    url: str | None = None
    value: str | None = None


class _Description(Spec):
    function_name: Name = "main"
    flat_args: Many[_Argument] = ()
    seed: int = 0
    rtol: Tolerated = 1e-5
    atol: Tolerated = 1e-8
    equal_nan: bool = False
    mode: Literal["compare", "benchmark"] = "compare"
    file_name: str = ""
    vmfb_name: str = ""
    expected_output: Many[str | _File] = ()


def read_description(folder: str) -> Case:
    """Raises `ValueError` or `SpecError` with what is wrong in it."""
    with open(os.path.join(folder, DESCRIPTION), "rb") as file:
        keys: Any = json.loads(decode_text(file.read(MAX_TEXT)))
    if not isinstance(keys, dict):
        raise ValueError("it must be one JSON object.")
    described = _Description.of(keys)
    if described.mode == "compare" and not described.expected_output:
        raise SpecError("a comparison needs at least one. Add it.", ("expected_output",))
    inputs, drawn = [], 0
    for index, argument in enumerate(each.Formula for each in described.flat_args):
        with at("flat_args", index):
            type = TensorType(argument.shape, dtype_named(argument.dtype))
            scale = argument.model_dump(include={"coeff", "offset"})
            inputs.append(Formula(formula=str(type), seed=described.seed, skip=drawn, **scale))
        drawn += math.prod(argument.shape)
    case = Case(
        function=described.function_name,
        inputs=inputs,
        rtol=described.rtol,
        atol=described.atol,
        equal_nan=described.equal_nan,
        run_flags=(),
        benchmark=Benchmark() if described.mode == "benchmark" else None,
    )
    expect = tuple(_expected(each, folder) for each in described.expected_output)
    return case.replace(expect=expect) if expect else case


def _expected(given: str | _File, folder: str) -> str | Download:
    """A file of that name in the folder spares the download."""
    url, name = (None, given) if isinstance(given, str) else (given.url, given.value)
    path = os.path.join(folder, name or os.path.basename(urlsplit(url or "").path))
    return Download(url) if url and not os.path.isfile(path) else f"@{path}"
