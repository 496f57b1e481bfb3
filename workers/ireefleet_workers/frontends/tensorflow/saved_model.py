"""Build a SavedModel or load one: what it exports, and calling that by flat lists of arrays."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from ireefleet_jobs.base.text import counted, shorten
from ireefleet_jobs.protocol.calls import PinnedFunction
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.types import Array, TensorType, dtype_of
from ireefleet_workers.frontends import Reference, Source
from ireefleet_workers.frontends.user_code import named_value, user_code
from ireefleet_workers.runner.wire import RefusedError

_DRAWS = re.compile(
    r"(State(less|ful))?(Random(?!Get|Index|Dataset).*|.*Normal(V2)?|Multinomial|Uniform(Full)?Int)"
    r"|StatefulUniform"
)
_MADE_UP_NAME = re.compile(r"|(keras_tensor|input_layer|args)(_\d+)*")
"""Keras numbers these by all that its process has built, so a job could not rely on them."""


@dataclass(frozen=True)
class SavedModelExport:
    """Arguments and results are flat, in `tf.nest`'s order: dictionaries go by sorted key."""

    function: Function
    concrete: Any

    def __call__(self, *tensors: Any) -> list[Any]:
        signature, given = self.concrete.structured_input_signature, iter(tensors)
        flat = [next(given) if _is_tensor(leaf) else leaf for leaf in tf.nest.flatten(signature)]
        args, kwargs = tf.nest.pack_sequence_as(signature, flat)
        return [
            leaf for leaf in tf.nest.flatten(self.concrete(*args, **kwargs)) if _is_tensor(leaf)
        ]

    def flat(self, specs: Sequence[Any] | None = None) -> Any:
        """Give a `tf.function` that is flat in and flat out, by default with its own types."""
        if specs is None:
            leaves = filter(_is_tensor, tf.nest.flatten(self.concrete.structured_input_signature))
            specs = [tf.TensorSpec(leaf.shape, leaf.dtype) for leaf in leaves]
        return tf.function(lambda *tensors: self(*tensors), input_signature=specs, autograph=False)


class SavedModel(Reference):
    def __init__(self, source: Source) -> None:
        self.path = source.path
        model = source.model
        device = "GPU" if tf.config.list_logical_devices("GPU") else "CPU"
        self.engine = f"TensorFlow {tf.__version__} on {device}"
        try:
            self.tags = _choose_tags(self.path, model.tags)
            self.loaded = tf.saved_model.load(str(self.path), self.tags)
        except (OSError, ValueError, RuntimeError, IndexError, tf.errors.OpError) as error:
            raise RefusedError(
                f"TensorFlow cannot load {self.path.name}: it is truncated or damaged, or lacks "
                f"its variables. Export it again.\n{error}".replace(f"{source.folder}/", ""),
                cause="the file is damaged",
            ) from None

        found = dict(_methods(self.loaded, "", set()))
        traces = {name: len(each.concrete_functions) for name, each in found.items()}
        methods = {
            name: _export(name, each.concrete_functions[0], each.function_spec.arg_names)
            for name, each in found.items()
            if traces[name] == 1
        }
        signatures = {
            name: _export(name, each, ()) for name, each in sorted(self.loaded.signatures.items())
        }
        wanted = set(model.exported_names)
        fits_methods = wanted <= set(methods) if wanted else bool(methods)
        self.is_object_graph = model.import_type == "v2" if model.import_type else fits_methods
        offered = methods if self.is_object_graph else signatures
        self.exports = {
            name: each for name, each in offered.items() if name in wanted or not wanted
        }
        left_out = {
            name: count
            for name, count in traces.items()
            if count != 1 and name not in offered and (name in wanted or not wanted)
        }
        self.warnings = [_left_out(left_out)] if left_out and model.import_type != "v1" else []
        if not self.exports or wanted - set(offered):
            asked = f"no {', '.join(sorted(wanted - set(offered)))}" if wanted else "nothing"
            as_type = f" as {model.import_type}" if model.import_type else ""
            advice = (
                "Choose among them with `import_type` and `exported_names`."
                if methods or signatures
                else "Give each tf.function one input_signature."
            )
            raise RefusedError(
                f"{self.path.name} has {asked} to import{as_type}. "
                f"It exports functions (v2): {', '.join(methods) or 'none'}; "
                f"signatures (v1): {', '.join(signatures) or 'none'}. "
                + (self.warnings[0] if self.warnings else advice)
            )

    def pinned(self, pin: PinnedFunction) -> Any:
        """A `tf.function` that calls an export with the pin's types, flat in and flat out."""
        specs = [tf.TensorSpec(type.shape, type.dtype.numpy) for type in pin.inputs]
        return self.exports[pin.function].flat(specs)

    def prepare(self, function: Function, inputs: Sequence[Array]) -> Callable[[], list[Array]]:
        export = self.exports[function.name]
        tensors = [tf.constant(array) for array in inputs]
        # Traced once, so that each call pays for TensorFlow's dispatch and not for our packing.
        call = tf.function(export.__call__, autograph=False).get_concrete_function(*tensors)
        return lambda: [np.asarray(output) for output in call(*tensors)]

    def random_ops(self, function: Function) -> list[str]:
        return list(filter(_DRAWS.fullmatch, operations_in(self.exports[function.name].concrete)))


def operations_in(concrete: Any) -> set[str]:
    """List the operations of a traced function and of all that it calls."""
    graph = concrete.graph.as_graph_def()
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return {node.op for node in nodes}


def _choose_tags(path: Path, stated: Sequence[str]) -> list[str]:
    """The whole tag set of the graph that has the stated tags, since a part would not load."""
    tag_sets = [
        sorted(graph.meta_info_def.tags) for graph in parse_saved_model(str(path)).meta_graphs
    ]
    wanted = set(stated or (["serve"] if len(tag_sets) > 1 else []))
    fitting = [tags for tags in tag_sets if wanted == set(tags)] or [
        t for t in tag_sets if wanted <= set(t)
    ]
    if len(fitting) != 1:
        listed = "; ".join(", ".join(tags) for tags in tag_sets)
        raise RefusedError(
            f"{path.name} has graphs with these tags: {listed}. State one set as `tags`."
        )
    return fitting[0]


def _methods(node: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The `tf.function`s of an object and the modules inside it."""
    for name, value in sorted(vars(node).items()):
        is_private = name.startswith("_") and name != "__call__"
        if is_private or name in ("signatures", "keras_api") or id(value) in seen:
            continue
        seen.add(id(value))
        if hasattr(value, "concrete_functions"):
            yield prefix + name, value
        elif isinstance(value, tf.__internal__.tracking.AutoTrackable):
            yield from _methods(value, f"{prefix}{name}.", seen)


def _left_out(traces: dict[str, int]) -> str:
    listed = ", ".join(f"{name} ({counted(count, 'trace')})" for name, count in traces.items())
    return (
        f"Left out, since a function needs exactly one trace: {shorten(listed, 200)}. "
        "Give each an input_signature, or list the others in `exported_names`."
    )


def _export(name: str, concrete: Any, parameters: Sequence[str]) -> SavedModelExport:
    args, kwargs = concrete.structured_input_signature
    labels = [*parameters, *map(str, range(len(parameters), len(args)))]
    inputs = [
        leaf
        for label, value in (*zip(labels, args, strict=False), *sorted(kwargs.items()))
        # A function's one dictionary goes by its keys alone.
        for leaf in _leaves(value, () if len(args) == 1 and isinstance(value, dict) else (label,))
    ]
    outputs = _leaves(concrete.structured_outputs, ())
    takes = list(filter(_is_tensor, tf.nest.flatten((args, kwargs))))
    if list(parameters) == ["args_0"] and not isinstance(args[0], dict):
        inputs = _with_keras_names(inputs, takes)
    function = Function(name=name, inputs=tuple(inputs), outputs=tuple(outputs))
    gives = filter(_is_tensor, tf.nest.flatten(concrete.structured_outputs))
    if any(leaf.dtype == tf.string for leaf in (*takes, *gives)):
        function = function.replace(
            defect=f"{name} takes or returns tf.string, and IREE has no strings. Export the "
            "numeric part of the model, or leave this function out with `exported_names`."
        )
    return SavedModelExport(function, concrete)


def _with_keras_names(inputs: list[Argument], specs: Sequence[Any]) -> list[Argument]:
    """Keras calls its one argument `args_0`, and keeps the names of its `Input`s in the specs."""
    names = [spec.name or "" for spec in specs]
    if len(set(names)) < len(names) or any(map(_MADE_UP_NAME.fullmatch, names)):
        return inputs
    return [argument.replace(name=name) for argument, name in zip(inputs, names, strict=True)]


def _leaves(value: Any, path: tuple[object, ...]) -> list[Argument]:
    return [
        Argument(type=_type_of(leaf), name=".".join(map(str, (*path, *below))))
        for below, leaf in zip(
            tf.__internal__.nest.yield_flat_paths(value), tf.nest.flatten(value), strict=True
        )
        if _is_tensor(leaf)
    ]


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, tf.TensorSpec | tf.Tensor)


def _type_of(spec: Any) -> TensorType | None:
    try:
        return TensorType(
            tuple(spec.shape.as_list()), dtype_of(np.dtype(spec.dtype.as_numpy_dtype))
        )
    except ValueError:  # An unknown rank, or strings.
        return None


def save_copy(source: Source, destination: Path) -> None:
    with user_code(source):
        model = _build(source) if source.model.symbol else _load_keras(source)
        if isinstance(model, keras.Model):
            model.export(str(destination), verbose=False)
        else:
            tf.saved_model.save(model, str(destination))


def _load_keras(source: Source) -> Any:
    try:
        return keras.saving.load_model(source.path, compile=False)
    except Exception as error:
        raise RefusedError(
            f"Keras cannot load {source.model.name}. If it has layers of its own, or only weights, "
            f"build it in a Python file and name that as file.py:function.\n{error}",
            cause=str(error),
        ) from None


def _build(source: Source) -> Any:
    """`Name` is a module, or a class or function that gives one when called with nothing."""
    name = source.model.name
    symbol = source.model.symbol
    value = named_value(source)
    if callable(value) and not isinstance(value, tf.Module | keras.Model):
        value = value()
    if not isinstance(value, tf.Module | keras.Model):
        raise RefusedError(
            f"{name}:{symbol} gives a {type(value).__name__}. Name a tf.Module or a Keras model."
        )
    return value
