"""JAX functions, through `jax.export`, with JAX as the reference.

A function is saved as a zip of its exports, one for each set of types that it was traced for.
"""

import inspect
import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax._src.export.shape_poly import UnexpectedDimVar

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import drawn
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.frontends import Conversion, Converted, Frontend, Reference, Source
from ireefleet_workers.frontends.tracing import (
    MOST_TRIED_ELEMENTS,
    TRACING_ADVICE,
    common_types,
    in_order,
    in_the_form_of,
    named_axes,
    open_in,
    require_inputs,
)
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError

Shapes = Sequence[tuple[int, ...]]

_USUAL_SIZES = (1, 2, 3, 4, 8, 16, 32, 64)
_MOST_SEARCHED = 4096
_NAMES = "names.json"
_SHAPE_ASSERTION = re.compile(r"^ *stablehlo\.custom_call @shape_assertion\(.*\n", re.MULTILINE)
"""Only XLA knows this call, by which an export checks that its symbolic sizes agree."""


def save_function(function: Any, calls: Sequence[InputTypes], dynamic: Dynamic, path: Path) -> None:
    """Save a function, or a `jax.export.Exported`, whose own types serve if no call has any.

    A call that the function refuses is left out, and fails later as its own case.
    """
    if isinstance(function, jax.export.Exported):
        calls = calls or [_types_of(function.in_avals)]
        if open_in(in_order(calls[0])):
            raise RefusedError(
                "The export has symbolic sizes. Give it a case with `inputs`.", "it needs inputs"
            )
        function = _flat_call_of(function)
    exports: dict[int, tuple[Any, list[str]]] = {}
    errors: dict[str, Exception] = {}
    for index, call in enumerate(require_inputs(calls)):
        try:
            exports[index] = _export(function, call, [each.shape for each in in_order(call)])
        except Exception as error:
            errors[_listed(in_order(call))] = error
    if not exports:
        raise next(iter(errors.values()))
    served = [calls[index] for index in exports]
    common = common_types(served)
    inputs = list(common) if isinstance(common, dict) else _names(function, len(common))
    if dynamic:
        shapes = _symbolic_shapes(served, inputs, dynamic)
        with _noting_comparisons() as compared:
            exports = {0: _export(function, served[0], shapes)}
        own = ([each.static_shape for each in in_order(call)] for call in served)
        _require_to_hold(exports[0][0], function, served[0], chain(own, _to_try(shapes, compared)))
    names = {
        "inputs": inputs,
        "outputs": next(iter(exports.values()))[1],
        "refused": {types: f"{type(error).__name__}: {error}" for types, error in errors.items()},
    }
    with zipfile.ZipFile(path, "w") as archive:
        for number, (export, _) in enumerate(exports.values()):
            archive.writestr(zipfile.ZipInfo(str(number)), bytes(export.serialize()))
        archive.writestr(zipfile.ZipInfo(_NAMES), json.dumps(names))


def _export(function: Any, call: InputTypes, shapes: Sequence[Any]) -> tuple[Any, list[str]]:
    """Export a function for a call's element types in these shapes, and name its outputs."""
    output_names: list[str] = []

    def flat(*arrays: Any) -> tuple[Any, ...]:
        named = dict(zip(call, arrays, strict=True)) if isinstance(call, dict) else {}
        leaves = jax.tree.leaves_with_path(function(**named) if named else function(*arrays))
        output_names[:] = (jax.tree_util.keystr(k, simple=True, separator=".") for k, _ in leaves)
        return tuple(leaf for _, leaf in leaves)

    types = in_order(call)
    avals = [jax.ShapeDtypeStruct(s, t.dtype.numpy) for s, t in zip(shapes, types, strict=True)]
    # A `jit` of our own keeps every argument, and undoes any donation of one.
    export = jax.export.export(jax.jit(flat, keep_unused=True), platforms=["cpu"])
    with with_64_bits(avals):
        return export(*avals), output_names


def _symbolic_shapes(calls: Sequence[InputTypes], names: list[str], dynamic: Dynamic) -> list[Any]:
    """Open the axes that are named, or else the batch, and those in which the calls differ.

    Axes that are equally long in every call get one symbol.
    """
    first = in_order(calls[0])
    axes = open_in(in_order(common_types(calls)))
    if isinstance(dynamic, dict):
        axes |= named_axes(dynamic, names, calls[0])
    else:
        axes |= {(i, 0) for i, t in enumerate(first) if t.shape and t.shape[0] == first[0].shape[0]}

    def spelled(index: int, axis: int) -> str:
        sizes = [str(in_order(call)[index].shape[axis]) for call in calls]
        return f"n{axis}_{'_'.join(sizes)}" if (index, axis) in axes else sizes[0]

    scope = jax.export.SymbolicScope()
    specs = (", ".join(spelled(i, a) for a in range(len(t.shape))) for i, t in enumerate(first))
    return [jax.export.symbolic_shape(spec, scope=scope) for spec in specs]


@contextmanager
def _noting_comparisons() -> Iterator[list[tuple[Any, Any]]]:
    """Note what symbolic sizes are compared with. JAX calls them unequal, and says nothing."""
    kind: Any = type(jax.export.symbolic_shape("n")[0])
    equals, compared = kind.__eq__, []

    def noting(size: Any, other: Any) -> Any:
        if isinstance(other, kind | int | np.integer):
            compared.append((size, other))
        return equals(size, other)

    with mock.patch.object(kind, "__eq__", noting):
        yield compared


def _to_try(symbolic: Sequence[Any], compared: Sequence[tuple[Any, Any]]) -> Iterator[Shapes]:
    """Give shapes whose open sizes are usual ones, or make the sides of a comparison equal."""
    symbols = {str(size) for shape in symbolic for size in shape if not isinstance(size, int)}

    def at(size: Any, value: int) -> int:
        if not jax.export.is_symbolic_dim(size):
            return int(size)
        return int(size._evaluate(dict.fromkeys(symbols, value)))

    values = set(_USUAL_SIZES)
    for size, other in {(str(a), str(b)): (a, b) for a, b in compared}.values():
        with suppress(UnexpectedDimVar, ArithmeticError):  # It is JAX's own, or has no value.
            candidates = chain(range(1, _MOST_SEARCHED), [at(other, 1)])
            values.update(islice((n for n in candidates if at(size, n) == at(other, n)), 1))
    for value in sorted(each for each in values if each > 0):
        shapes = [tuple(at(size, value) for size in shape) for shape in symbolic]
        if sum(map(math.prod, shapes)) <= MOST_TRIED_ELEMENTS:
            yield shapes


def _require_to_hold(export: Any, function: Any, call: InputTypes, tried: Iterable[Shapes]) -> None:
    """Refuse an export with symbolic sizes if the function itself answers otherwise at any."""
    dtypes = [each.dtype for each in in_order(call)]
    for shapes in tried:
        types = list(map(TensorType, shapes, dtypes))
        arrays = [drawn(each, seed=0).load(lambda _: io.BytesIO()) for each in types]
        with with_64_bits(export.in_avals):
            try:
                wanted = _export(function, in_the_form_of(call, types), shapes)[0].call(*arrays)
            except Exception:  # The function itself does not take these sizes.
                continue
            pairs = zip(export.call(*arrays), wanted, strict=True)
            if not all(
                a.shape == b.shape and jax.numpy.allclose(a, b, 1e-3, 1e-5, True) for a, b in pairs
            ):
                raise RefusedError(
                    f"The function needs a fixed size: it treats {_listed(types)} apart from other "
                    "sizes. Change that code, name fewer axes in `dynamic`, or drop it.",
                    cause="its code needs a fixed size",
                )


def _listed(types: Iterable[TensorType]) -> str:
    return ", ".join(map(str, types))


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
        self._refused: dict[str, str] = names.get("refused", {})
        self.exports = {_types_of(each.in_avals): each for each in exports}
        self.output_types = [_types_of(each.out_avals) for each in exports]

    def export_for(self, types: tuple[TensorType, ...]) -> Any:
        if said := self._refused.get(_listed(types)):
            raise RefusedError(f"The function refuses {_listed(types)}. {said}", cause=said)
        for own, export in self.exports.items():
            pairs = zip(own, types, strict=True)
            if all(
                a.dtype == b.dtype and (a == b or a.admits_shape(b.static_shape)) for a, b in pairs
            ):
                return export
        raise RefusedError(
            f"The function was not traced for {_listed(types)}. Give that case `inputs` of its own."
        )


def _types_of(avals: Iterable[Any]) -> tuple[TensorType, ...]:
    return tuple(
        TensorType(
            tuple(n if isinstance(n, int) else None for n in each.shape), dtype_of(each.dtype)
        )
        for each in avals
    )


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
            save_function(function, source.model.input_types, source.model.dynamic, path)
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
        steps = [f"traced for {_listed(types) or 'no inputs'}", "exported as StableHLO"]
        export = saved.exports.get(types) or saved.export_for(types)
        if conversion.pins and types not in saved.exports:  # Its sizes are symbolic.
            export, _ = _export(export.call, types, [each.shape for each in types])
        return Converted(conversion.write(_SHAPE_ASSERTION.sub("", export.mlir_module())), steps)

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
