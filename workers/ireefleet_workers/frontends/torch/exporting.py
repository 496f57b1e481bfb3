"""Get an exported program: from a `torch.nn.Module` and its cases' types, or from a `.pt2` file."""

import collections
import copy
import dataclasses
import functools
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.spec.job_spec import Dynamic
from ireefleet_jobs.tensors.types import Array, dtype_of
from ireefleet_workers.frontends import Source
from ireefleet_workers.frontends.torch.tracer import Tracer
from ireefleet_workers.frontends.tracing import require_inputs
from ireefleet_workers.runner.wire import RefusedError


def save_module(
    module: Any, calls: Sequence[InputTypes], dynamic: Dynamic, path: Path, *, can_trace_again: bool
) -> None:
    """Export and save a module, or a plain function of tensors."""
    if isinstance(module, type):
        raise RefusedError(
            f"{module.__name__} is a class. Give an instance of it, or a function that takes "
            "nothing and returns one."
        )
    if not isinstance(module, torch.nn.Module):
        function, module = module, torch.nn.Module()
        module.forward = functools.wraps(function)(
            lambda *args, **kwargs: function(*args, **kwargs)
        )
    program = export(module, require_inputs(calls), dynamic, can_trace_again=can_trace_again)
    save_program(program, path)


def save_program(program: Any, path: Path) -> None:
    """Save a program without its example inputs, which would be pickled and may be large."""
    program = copy.copy(program)
    program.example_inputs = None
    torch.export.save(program, path)


def export(
    module: Any,
    calls: Sequence[InputTypes],
    dynamic: Dynamic = False,
    *,
    as_one_dict: bool = False,
    can_trace_again: bool = True,
) -> Any:
    """Export one program for all the calls that the model itself accepts.

    A size in which they differ is dynamic. A call that is left out fails later, as its own case.
    """
    tracer = Tracer(module, as_one_dict)

    def export_for(served: Sequence[InputTypes]) -> Any:
        program = tracer.trace_open(served, dynamic) if dynamic else tracer.trace_all(served)
        tracer.require_to_hold(program, served, strict=can_trace_again)
        _name_tuples(program.call_spec.out_spec)
        return program

    with _for_inference(module):
        try:
            return export_for(calls)
        except Exception:
            accepted = list(filter(tracer.accepts, calls)) if len(calls) > 1 else []
            if len(accepted) in (0, len(calls)):
                raise
        return export_for(accepted)


def call_with_arrays(module: Any, *args: Array, **kwargs: Array) -> Any:
    """Call a module as a reference, with floats in the type of its own weights."""
    floats = (each.dtype for each in module.parameters() if each.is_floating_point())
    own = next(floats, torch.float32)

    def as_tensor(array: Array) -> Any:
        if dtype_of(array.dtype).kind != "float":
            return torch.from_numpy(array)
        return torch.from_numpy(array.astype("f8")).to(own)

    with _for_inference(module), torch.no_grad():
        return module(*map(as_tensor, args), **{k: as_tensor(v) for k, v in kwargs.items()})


def _name_tuples(spec: Any) -> None:
    """torch saves a named tuple only under a name that was registered for it."""
    kind = spec.context
    if pytree.is_namedtuple_class(kind) and kind not in pytree.SUPPORTED_SERIALIZED_TYPES:
        pytree._register_namedtuple(kind, serialized_type_name=f"{kind.__name__}{id(kind)}")
    for child in spec.children():
        _name_tuples(child)


def _plain(result: Any) -> Any:
    """Turn each dataclass that torch was not told of into a dictionary."""

    def convert(leaf: Any) -> Any:
        return _plain(vars(leaf)) if dataclasses.is_dataclass(leaf) else leaf

    return pytree.tree_map(convert, result)


@contextmanager
def _for_inference(module: Any) -> Iterator[None]:
    """A live module is its owner's, so it gets its modes back."""
    modes = [(each, each.training) for each in module.modules()]
    hook = module.eval().register_forward_hook(lambda _module, _args, result: _plain(result))
    try:
        yield
    finally:
        hook.remove()
        for each, is_training in modes:
            each.training = is_training


def read_program(source: Source) -> Any:
    try:
        _register_stand_ins(source)
        return torch.export.load(source.path)
    except Exception as error:
        raise RefusedError(
            f"torch {torch.__version__} cannot load {source.model.name}: it is damaged, or from "
            f"another release. Export it again.\n{error}",
            cause="the file is damaged",
        ) from None


def _register_stand_ins(source: Source) -> None:
    """torch needs a class for each name in the signature. Only their fields matter to us."""
    with zipfile.ZipFile(source.path) as archive:
        names = [name for name in archive.namelist() if name.endswith("models/model.json")]
        modules = [json.loads(archive.read(name))["graph_module"] for name in names]
    for module in modules:
        for name, named in module.get("treespec_namedtuple_fields", {}).items():
            if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                stand_in = collections.namedtuple("StandIn", named["field_names"])  # type: ignore[misc]
                pytree._register_namedtuple(stand_in, serialized_type_name=name)
        signature = module["module_call_graph"][0]["signature"]
        for side in ("in_spec", "out_spec"):
            for name in _types_in(json.loads(signature[side])[1]):
                if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
                    _register_record(name)


def _types_in(spec: dict[str, Any]) -> Iterator[str]:
    if spec["type"]:
        yield spec["type"]
    for child in spec["children_spec"]:
        yield from _types_in(child)


def _register_record(name: str) -> None:
    class Record:
        def __init__(self, values: Any, context: Any) -> None:
            self.values, self.context = list(values), context

        def with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
            """A dataclass notes its fields in a pair of lists, and a kind of dict in one."""
            listed = self.context if isinstance(self.context, list) else []
            fields = listed[0] if listed and isinstance(listed[0], list) else listed
            keys = fields if len(fields) == len(self.values) else range(len(self.values))
            return list(zip(map(pytree.MappingKey, keys), self.values, strict=True)), self.context

    pytree.register_pytree_node(
        Record,
        lambda record: (record.values, record.context),
        Record,
        serialized_type_name=name,
        flatten_with_keys_fn=Record.with_keys,
    )
