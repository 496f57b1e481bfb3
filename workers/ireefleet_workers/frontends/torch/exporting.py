"""Export a `torch.nn.Module` for the types that its cases pass."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ireefleet_jobs.resolve.job import InputTypes
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.frontends.tracing import common_types, require_inputs
from ireefleet_workers.runner.wire import RefusedError


def save_module(module: Any, calls: Sequence[InputTypes], path: Path) -> None:
    """`module` may also be a plain function of tensors."""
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
    save_program(export(module, require_inputs(calls)), path)


def save_program(program: Any, path: Path) -> None:
    """Its example inputs would be pickled into the file, and may be large."""
    (program := copy.copy(program)).example_inputs = None
    torch.export.save(program, path)


def export(module: Any, calls: Sequence[InputTypes], *, as_one_dict: bool = False) -> Any:
    """One program for all the calls: a size in which they differ is dynamic."""
    common = common_types(calls)
    types = list(common.values() if isinstance(common, dict) else common)
    if None in types:
        raise RefusedError(
            "The cases pass an input in different ranks or element types, and one export serves "
            "only one of each. Give those cases a program of their own."
        )
    by_input = zip(*(c.values() if isinstance(c, dict) else c for c in calls), strict=True)
    tensors, sizes = [], torch.export.ShapesCollection()
    for type, given in zip(types, by_input, strict=True):
        assert type
        # The largest, since torch takes a size of 1 for a constant.
        largest = tuple(map(max, zip(*(each.static_shape for each in given), strict=True)))
        tensors.append(tensor := zeros(TensorType(largest, type.dtype)))
        sizes[tensor] = dynamic_sizes(type)
    args, kwargs = tuple(tensors), {}
    if isinstance(common, dict):
        named = dict(zip(common, tensors, strict=True))
        args, kwargs = ((named,), {}) if as_one_dict else ((), named)
    is_dynamic = any(type and not type.is_static for type in types)
    with _for_inference(module):
        program = torch.export.export(
            module, args, kwargs, dynamic_shapes=sizes if is_dynamic else None
        )
    _name_tuples(program.call_spec.out_spec)
    return program


def zeros(type: TensorType) -> Any:
    return torch.zeros(type.static_shape, dtype=getattr(torch, type.dtype.numpy_name))


def dynamic_sizes(type: TensorType) -> dict[int, Any]:
    return {axis: torch.export.Dim.AUTO for axis, size in enumerate(type.shape) if size is None}


def _name_tuples(spec: Any) -> None:
    """torch saves a named tuple only under a name that was registered for it."""
    kind = spec.context
    if pytree.is_namedtuple_class(kind) and kind not in pytree.SUPPORTED_SERIALIZED_TYPES:
        pytree._register_namedtuple(kind, serialized_type_name=f"{kind.__name__}{id(kind)}")
    for child in spec.children():
        _name_tuples(child)


def _plain(result: Any) -> Any:
    """With each dataclass that torch was not told of as a dictionary."""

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
