"""The inputs of a case that gives none: random values, in sizes that fit each other."""

import ast
import operator
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.tensors.signatures import AllowedSizes, Argument, Function
from ireefleet_jobs.tensors.sources import Tensor, drawn
from ireefleet_jobs.tensors.types import TensorType

DYNAMIC_SIZES = (2, 5)
"""Not 1, which broadcasts and so hides mistakes."""
_IMAGE_SCALE = 16
"""A dynamic height or width of 2 would not get through a few convolutions."""
_LONGEST_EXPRESSION = 200
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floor": lambda value: value // 1,
    "ceiling": lambda value: -(-value // 1),
    "min": min,
    "max": max,
}


def default_inputs(function: Function, dynamic_size: int) -> Iterator[Tensor]:
    named = _sizes_by_name(function, dynamic_size)
    for index, argument in enumerate(function.inputs):
        if argument.example:
            yield argument.example
            continue
        if argument.type is None:
            raise InputError(f"the type of input {index} is unknown, so `inputs` must be given")
        shape = tuple(
            _size_of(argument, axis, dynamic_size, named) if size is None else size
            for axis, size in enumerate(argument.type.shape)
        )
        dtype = argument.type.dtype
        if argument.quantized and dtype.is_exact:
            low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
            yield drawn(TensorType(shape, dtype), index, low, low + (1 << dtype.bits))
        else:
            yield drawn(TensorType(shape, dtype), index)


def _sizes_by_name(function: Function, dynamic_size: int) -> dict[str, int]:
    """One name has one size: the largest that any of its places would get."""
    sizes: dict[str, int] = {}
    for argument in function.inputs:
        for axis, name in enumerate(argument.dims):
            if name:
                sizes[name] = max(sizes.get(name, 0), _usual_size(argument, axis, dynamic_size))
    return sizes


def _size_of(argument: Argument, axis: int, dynamic_size: int, named: Mapping[str, int]) -> int:
    usual = _usual_size(argument, axis, dynamic_size)
    if argument.sizes or not (name := argument.dims[axis] if argument.dims else ""):
        return usual
    try:
        size = int(_value_of(_parsed(name), lambda symbol: named.get(symbol, dynamic_size)))
    except (ValueError, SyntaxError, TypeError, ArithmeticError):
        size = 0
    return size if size > 0 else named[name]  # Else it is a name, such as `batch-size`.


def _usual_size(argument: Argument, axis: int, dynamic_size: int) -> int:
    assert argument.type
    allowed, usual = argument.sizes[axis] if argument.sizes else AllowedSizes(), AllowedSizes()
    if (allowed.first, allowed.step) != (usual.first, usual.step):
        size = allowed.first + allowed.step * (dynamic_size - usual.first)
    else:
        size = dynamic_size * (_IMAGE_SCALE if axis and len(argument.type.shape) == 4 else 1)
    return size if allowed.most is None else min(size, allowed.most)


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > _LONGEST_EXPRESSION:
        raise ValueError(text)
    return ast.parse(text.strip(), mode="eval").body


def _value_of(node: ast.expr, size_of: Callable[[str], int]) -> Any:
    """Of a size such as `2*n` or `past + seq`. Nothing is run."""
    match node:
        case ast.Name(name):
            return size_of(name)
        case ast.Constant(int(number)):
            return number
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value_of(left, size_of), _value_of(right, size_of))
        case ast.Call(ast.Name(name), arguments) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()](*(_value_of(each, size_of) for each in arguments))
    raise ValueError(node)
