"""JAX functions, through `jax.export`, with JAX as the reference.

A function is saved as a zip of its exports, one for each set of types that it was traced for.
"""

import inspect
import json
import zipfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.frontends.tracing import TRACING_ADVICE, common_types, require_inputs
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError

_NAMES = "names.json"


def save_function(function: Any, calls: Sequence[InputTypes], path: Path) -> None:
    """`function` may also be a `jax.export.Exported`, whose own types serve if no call has any."""
    if isinstance(function, jax.export.Exported):
        function, calls = _flat_call_of(function), calls or [_types_of(function.in_avals)]
    common = common_types(require_inputs(calls))
    keys = list(common) if isinstance(common, dict) else []
    names = {"inputs": keys or _names(function, len(common))}

    def flat(*arrays: Any) -> tuple[Any, ...]:
        results = function(**dict(zip(keys, arrays, strict=True))) if keys else function(*arrays)
        leaves = jax.tree.leaves_with_path(results)
        names["outputs"] = [
            jax.tree_util.keystr(key, simple=True, separator=".") for key, _ in leaves
        ]
        return tuple(leaf for _, leaf in leaves)

    # A `jit` of our own keeps every argument, and undoes any donation of one.
    export = jax.export.export(jax.jit(flat, keep_unused=True), platforms=["cpu"])
    with zipfile.ZipFile(path, "w") as archive:
        for number, call in enumerate(calls):
            types = call.values() if isinstance(call, dict) else call
            avals = [jax.ShapeDtypeStruct(each.static_shape, each.dtype.numpy) for each in types]
            with with_64_bits(avals):
                archive.writestr(zipfile.ZipInfo(str(number)), bytes(export(*avals).serialize()))
        archive.writestr(zipfile.ZipInfo(_NAMES), json.dumps(names))


def with_64_bits(avals: Iterable[Any]) -> AbstractContextManager[Any]:
    """Turn on JAX's 64-bit mode if a value needs it. JAX would else narrow that silently."""
    is_wide = any(each.dtype.name.endswith(("int64", "float64", "128")) for each in avals)
    return jax.enable_x64(True) if is_wide else nullcontext()


class SavedFunction:
    def __init__(self, path: Path) -> None:
        with zipfile.ZipFile(path) as archive:
            names = json.loads(archive.read(_NAMES))
            members = (archive.read(name) for name in archive.namelist() if name != _NAMES)
            exports = [jax.export.deserialize(bytearray(each)) for each in members]
        self.input_names: list[str] = names["inputs"]
        self.output_names: list[str] = names["outputs"]
        self.exports = {_types_of(each.in_avals): each for each in exports}
        self.output_types = [_types_of(each.out_avals) for each in exports]

    def export_for(self, types: tuple[TensorType, ...]) -> Any:
        if types not in self.exports:
            raise RefusedError(
                f"The function was not traced for {', '.join(map(str, types))}. Give that case "
                "`inputs` of its own."
            )
        return self.exports[types]


def _types_of(avals: Iterable[Any]) -> tuple[TensorType, ...]:
    if not all(isinstance(size, int) for each in avals for size in each.shape):
        raise RefusedError(
            "The export has symbolic sizes. Give it a case with `inputs`.", cause="it needs inputs"
        )
    return tuple(TensorType(tuple(each.shape), dtype_of(each.dtype)) for each in avals)


def _flat_call_of(export: Any) -> Any:
    def call(*arrays: Any) -> Any:
        args, kwargs = export.in_tree.unflatten(arrays)
        return export.call(*args, **kwargs)

    return call


def _names(function: Any, count: int) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)
    return [name for name, _ in zip(chain(named, repeat("")), range(count), strict=False)]


class Jax(Frontend):
    def preload(self) -> None:
        jax.config.update("jax_platforms", "cpu")

    def save(self, source: Source, out: Path) -> str | None:
        if not source.model.symbol:
            return None
        with user_code(source):
            if not callable(function := named_value(source)):
                raise RefusedError(
                    f"{source.model.symbol} is a {type(function).__name__}. Name a function."
                )
        with user_code(source, TRACING_ADVICE):
            path = out / f"{source.stem}.jaxexport"
            save_function(function, source.model.input_types, path)
        return path.name

    def signatures(self, source: Source) -> list[Function]:
        saved = SavedFunction(source.path)
        inputs = zip(saved.input_names, common_types(list(saved.exports)), strict=True)
        outputs = zip(saved.output_names, common_types(saved.output_types), strict=True)
        return [
            Function(
                name="main",
                inputs=tuple(Argument.model_validate({"name": n, "type": t}) for n, t in inputs),
                outputs=tuple(Argument.model_validate({"name": n, "type": t}) for n, t in outputs),
            )
        ]

    def convert(self, conversion: Conversion) -> Converted:
        saved = SavedFunction(conversion.source.path)
        if not conversion.pins and len(saved.exports) > 1:
            raise RefusedError(
                "JAX traces a function for one set of shapes, and its cases have more."
            )
        types = conversion.pinned_types() if conversion.pins else next(iter(saved.exports))
        steps = [f"traced for {', '.join(map(str, types)) or 'no inputs'}", "exported as StableHLO"]
        return Converted(conversion.write(saved.export_for(types).mlir_module()), steps)

    def load(self, source: Source) -> Reference:
        return JaxReference(SavedFunction(source.path))


class JaxReference(Reference):
    def __init__(self, saved: SavedFunction) -> None:
        self._saved, self.engine = saved, f"JAX {jax.__version__} on CPU"

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        export = self._saved.export_for(tuple(map(TensorType.of, inputs)))
        compiled = jax.jit(export.call)
        avals = (*export.in_avals, *export.out_avals)
        with with_64_bits(avals):
            arrays = [jax.numpy.array(each) for each in inputs]

        def call() -> list[Array]:
            with with_64_bits(avals):
                return [np.asarray(each) for each in compiled(*arrays)]

        return call


FRONTEND = Jax()
