"""The script that calls a shipped module, on a case that it has passed, and that case's tensors.

For a module that generates text, the same script also generates from a prompt.
"""

import inspect
import io
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib import resources
from pprint import pformat
from typing import Any

import jinja2
import numpy as np

from ireefleet_jobs.base.text import printable, shorten
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.protocol.calls import ModuleCall, calls_of
from ireefleet_jobs.protocol.records import BuiltModule
from ireefleet_jobs.protocol.running import VerifyRequest
from ireefleet_jobs.results.report import Result
from ireefleet_jobs.spec.samples import usual_new_tokens
from ireefleet_jobs.tensors.comparison import bounds_for, precision_of
from ireefleet_jobs.tensors.judging import Distance
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.sources import (
    CallInput,
    IgnoredOutput,
    LiteralTensor,
    NamedBuffer,
    PassedOutput,
    Tensor,
)
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.runner import decoding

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
    stem: str
    """Of the names of the files that are written beside it."""
    read: Callable[[Digest], bytes]

    def __post_init__(self) -> None:
        self._arrays: dict[str, Any] = {}
        self._buffers: dict[str, str] = {}
        """For each named buffer, the Python that gives its first values."""
        self._calls = []
        if example := self.module.example:
            errors = iter(example.distances)
            calls = calls_of(example.request.execution)
            self._calls = [self._call(each, example.request, errors) for each in calls]

    def text(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.FunctionLoader(_template), trim_blocks=True, lstrip_blocks=True
        )
        environment.filters |= {"quoted": _quoted, "comment": _as_comment, "sizes": _sizes}
        scopes: dict[str, list[str]] = {}
        for archive in self.module.parameters:
            scopes.setdefault(archive.scope, []).append(self.names[archive.digest])
        example, rules = self.module.example, self.module.decoding
        zeros = list(map(_zeros, rules.buffers.values())) if rules else []
        source = _source_of(self.module)
        arguments = (each for call in self._calls for each in call.arguments)
        return (
            environment.get_template("call.py.jinja")
            .render(
                module=self.module,
                result=self.result,
                names=self.names,
                scopes=scopes,
                case=example and example.name,
                stem=self.stem,
                calls=self._calls,
                buffers=self._buffers,
                rules=rules and pformat(rules.model_dump(exclude={"buffers"}), compact=True),
                zeros=zeros,
                decoding_loop=_decoding_loop(),
                source=source,
                usual_tokens=usual_new_tokens(has_file=source != "text"),
                has_other_types=any(
                    "ml_dtypes" in each for each in (*arguments, *self._buffers.values(), *zeros)
                ),
            )
            .rstrip()
            + "\n"
        )

    def tensors(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, **self._arrays)
        return file.getvalue()

    def _call(
        self, call: ModuleCall, request: VerifyRequest, errors: Iterator[Distance]
    ) -> _ScriptCall:
        declared = (*call.built.inputs, *[Argument()] * len(call.call.inputs))
        arguments = [
            self._input(f"{call.prefix}input_{index}", given, declared[index])
            for index, given in enumerate(call.call.inputs)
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

    def _input(self, key: str, given: CallInput, argument: Argument) -> str:
        if isinstance(given, PassedOutput):
            output = f"outputs[{given.call}][{given.output}]"
            return f"{output}.item()" if argument.scalar else output
        if not isinstance(given, NamedBuffer):
            return self._argument(key, given, argument)
        if given.name not in self._buffers:
            is_zero = isinstance(given.initial, LiteralTensor) and given.initial.values == "0"
            type = given.type.with_dtype((argument.type or given.type).dtype)
            self._buffers[given.name] = (
                _zeros(type) if is_zero else self._argument(key, given.initial, argument)
            )
        return f"buffers[{_quoted(given.name)}]"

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


def _template(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _source_of(module: BuiltModule) -> str:
    """Say what a module generates from. Pictures have channels, and so four axes."""
    encoders = (each.inputs[0].type for each in module.functions if each.name == "encode")
    features = next(encoders, None) if module.decoding else None
    if not features or features.dtype.is_exact:
        return "text"
    return "picture" if len(features.shape) == 4 else "sound"


def _zeros(type: TensorType) -> str:
    package = "np" if type.dtype.is_native else "ml_dtypes"
    return f"np.zeros({type.shape}, {package}.{type.dtype.numpy_name})"


def _decoding_loop() -> str:
    """Give the very loop that generated for the verdict, from after its imports."""
    return inspect.getsource(decoding).partition("import numpy as np\n")[2].strip()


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
