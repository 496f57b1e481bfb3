"""The script that calls a shipped module, on a case that it has passed, and that case's tensors."""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2
import numpy as np

from ireefleet_jobs.base.text import printable, shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.calls import ModuleCall, calls_of
from ireefleet_jobs.protocol.records import BuiltModule
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.tensors.comparison import bounds_for, precision_of
from ireefleet_jobs.tensors.judging import Distance
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import IgnoredOutput, Tensor
from ireefleet_jobs.tensors.types import Array, dtype_of

_MARGIN = 1.5
"""An output that passed by a looser rule may be this many times as far off as it was then."""


@dataclass(frozen=True)
class _Expectation:
    index: int
    key: str
    rtol: float
    atol: float
    mean_error: float
    """It is 0 for an output that keeps to the elementwise rule."""


@dataclass(frozen=True)
class _ScriptCall:
    function: str
    arguments: list[str]
    """As Python."""
    expectations: list[_Expectation]


@dataclass
class CallingScript:
    module: BuiltModule
    result: Result
    names: Mapping[Digest, str]
    """Of the module's file, and of its weights'."""
    tensors_name: str
    read: Callable[[Digest], bytes]

    def __post_init__(self) -> None:
        assert self.module.example
        self._example = self.module.example
        self._arrays: dict[str, Any] = {}
        errors = iter(self._example.distances)
        self._calls = [
            self._call(each, errors) for each in calls_of(self._example.request.execution)
        ]

    def text(self) -> str:
        environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        environment.filters |= {"quoted": _quoted, "comment": _as_comment, "sizes": _sizes}
        template = (resources.files(__package__) / "call.py.jinja").read_text("utf-8")
        scopes: dict[str, list[str]] = {}
        for archive in self.module.parameters:
            scopes.setdefault(archive.scope, []).append(self.names[archive.digest])
        return (
            environment.from_string(template).render(
                module=self.module,
                result=self.result,
                names=self.names,
                scopes=scopes,
                case=self._example.name,
                tensors=self.tensors_name,
                calls=self._calls,
                has_other_types=any(
                    "ml_dtypes" in a for call in self._calls for a in call.arguments
                ),
            )
            + "\n"
        )

    def tensors(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, **self._arrays)
        return file.getvalue()

    def _call(self, call: ModuleCall, errors: Iterator[Distance]) -> _ScriptCall:
        request = self._example.request
        declared = (*call.built.inputs, *[Argument()] * len(call.call.inputs))
        arguments = [
            self._argument(f"{call.prefix}input_{index}", tensor, declared[index])
            for index, tensor in enumerate(call.call.inputs)
        ]
        expectations = []
        for index, expected in enumerate(call.call.expect or ()):
            if isinstance(expected, IgnoredOutput):
                continue
            want, key = self._load(expected), f"{call.prefix}output_{index}"
            precision = precision_of(expected.type.dtype, request.conversions)
            bounds = bounds_for(want, request.tolerance, precision)
            self._arrays[key] = want if expected.type.dtype.is_native else want.astype(np.float32)
            largest, mean = (_rounded_up(_MARGIN * each) for each in next(errors))
            atol = max(_rounded_up(bounds.atol), largest)
            expectations.append(_Expectation(index, key, bounds.rtol, atol, mean))
        return _ScriptCall(call.built.name, arguments, expectations)

    def _argument(self, key: str, tensor: Tensor, argument: Argument) -> str:
        with np.errstate(over="ignore"):
            array = self._load(tensor).astype((argument.type or tensor.type).dtype.numpy)
        dtype = dtype_of(array.dtype)
        self._arrays[key] = array if dtype.is_native else array.astype(np.float32)
        if argument.scalar:
            return f'case["{key}"].item()'
        cast = "" if dtype.is_native else f".astype(ml_dtypes.{dtype.numpy_name})"
        return f'case["{key}"]{cast}'

    def _load(self, tensor: Tensor) -> Array:
        return tensor.load(lambda digest: io.BytesIO(self.read(digest)))


def _sizes(argument: Argument) -> str:
    """Write in Python which sizes each axis may have."""
    axes = []
    for axis, size in enumerate(argument.type.shape if argument.type else ()):
        if limit := argument.limits.get(axis):
            end = limit.most + 1 if limit.most else "sys.maxsize"
            axes.append(f"range({limit.least}, {end}, {limit.step})".replace(", 1)", ")"))
        else:
            axes.append("ANY" if size is None else f"[{size}]")
    return f"[{', '.join(axes)}]"


def _rounded_up(value: float) -> float:
    return float(f"{value * 1.01:.3g}")


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_comment(text: object) -> str:
    return shorten(" ".join(printable(str(text)).split()), 400)
