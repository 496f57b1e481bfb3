"""A program's cases against its functions: default cases and inputs, and the signature check."""

import ast
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from ireefleet_jobs.base.errors import InputError, suggest
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.text import counted
from ireefleet_jobs.protocol.calls import BoundCall
from ireefleet_jobs.resolve.job import JobCall, JobCase, JobProgram
from ireefleet_jobs.results.pairing import UNNAMED
from ireefleet_jobs.tensors.literals import parse_values
from ireefleet_jobs.tensors.signatures import AllowedSizes, Argument, Function
from ireefleet_jobs.tensors.sources import (
    BareNumber,
    GivenTensor,
    GivenTensors,
    IgnoredOutput,
    LiteralTensor,
    Tensor,
    drawn,
)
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


def cases_of(program: JobProgram, functions: Sequence[Function]) -> Collection[JobCase]:
    """The stated cases, or else the default ones."""
    return program.cases or [
        case for function in functions for case in _default_cases(program, function)
    ]


def with_names(cases: Collection[JobCase], functions: Sequence[Function]) -> Iterator[JobCase]:
    """Yield the cases, each with a name that no other has."""
    only = functions[0].name if len(functions) == 1 else None
    taken: set[str] | None = None
    repeats: dict[str, int] = {}
    for case in cases:
        if case.name:
            yield case
            continue
        if taken is None:
            taken = {each.name for each in cases if each.name}
        name = base = case.label(only) or UNNAMED
        while name in taken:
            repeats[base] = repeats.get(base, 1) + 1
            name = f"{base}-{repeats[base]}"
        taken.add(name)
        yield case.replace(name=name)


def bind_case(
    case: JobCase | None, functions: Sequence[Function], built: Sequence[Function]
) -> tuple[BoundCall, ...]:
    """Check a case's calls, since IREE would not. Raises `InputError` with what is wrong."""
    if case is None:
        raise InputError("The program exports no function to run. Make one public.")
    if case.problem:
        raise InputError(case.problem)
    return tuple(_bind(call, functions, built) for call in case.calls)


def _default_cases(program: JobProgram, function: Function) -> Iterator[JobCase]:
    is_dynamic = any(each.type and not each.type.is_static for each in function.inputs)
    for size in DYNAMIC_SIZES if is_dynamic else DYNAMIC_SIZES[:1]:
        yield JobCase(
            name=f"{function.name}[{size}]" if is_dynamic else function.name,
            calls=(JobCall(function=function.name, dynamic_size=size),),
            tolerance=program.tolerance,
            reference=program.reference,
            benchmark=program.benchmark,
        )


def _bind(call: JobCall, functions: Sequence[Function], built: Sequence[Function]) -> BoundCall:
    function = _function(call.function, functions)
    compiled = next((f for f in built if f.name == function.name), function)
    if defect := function.defect or compiled.defect:
        raise InputError(defect)
    try:
        if call.inputs is None and call.expect is not None and function.inputs:
            raise InputError("the case has `expect` but no `inputs`")
        given = (
            tuple(default_inputs(function, call.dynamic_size))
            if call.inputs is None
            else call.inputs
        )
        ordered = _in_order(given, function.inputs, "input")
        if len(ordered) != len(function.inputs):
            raise InputError(
                f"{counted(len(ordered), 'input')} given, {len(function.inputs)} taken"
            )
        inputs = tuple(map(_typed, ordered, function.inputs))
        for index, (tensor, wanted) in enumerate(zip(inputs, function.inputs, strict=True)):
            _check_input(index, tensor.type, wanted, compiled.inputs[index : index + 1])
        _check_named_sizes(inputs, function.inputs)
        expect = None
        if call.expect is not None:
            outputs = _in_order(call.expect, function.outputs, "output")
            declared = (*function.outputs, *[Argument()] * len(outputs))
            expect = tuple(
                each if isinstance(each, IgnoredOutput) else _typed(each, argument)
                for each, argument in zip(outputs, declared, strict=False)
            )
    except InputError as error:
        problem = str(error).removesuffix(".")
        if call.inputs is None and call.expect is None:
            raise InputError(f"We cannot make up inputs for {function}: {problem}.") from None
        raise InputError(f"{problem}. Make the case fit {function}.") from None
    are_ours = call.inputs is None and bool(inputs)
    return BoundCall(function=function, inputs=inputs, expect=expect, are_inputs_ours=are_ours)


def _function(name: str | None, functions: Sequence[Function]) -> Function:
    by_name = {function.name: function for function in functions}
    if name is None and len(functions) == 1:
        return functions[0]
    if name is None:
        raise InputError(f"Say which `function` the case calls. {suggest('', by_name)}")
    if name not in by_name:
        raise InputError(f"There is no function '{name}'. {suggest(name, by_name)}")
    return by_name[name]


def _check_named_sizes(inputs: Sequence[Tensor], arguments: Sequence[Argument]) -> None:
    seen: dict[str, tuple[int | None, str]] = {}
    for tensor, argument in zip(inputs, arguments, strict=True):
        for name, size in zip(argument.dims, tensor.type.shape, strict=False):
            first_size, first = seen.setdefault(name, (size, argument.name))
            if name.isidentifier() and size != first_size:
                raise InputError(
                    f"{name} is {first_size} in {first}, but {size} in {argument.name}"
                )


def _in_order(
    given: GivenTensors, arguments: Sequence[Argument], noun: str
) -> Sequence[GivenTensor]:
    if not isinstance(given, dict):
        return given
    names = [argument.name for argument in arguments]
    if not all(names):
        raise InputError(f"the {noun}s have no names, so they must be given as a list")
    for name in given:
        if name not in names:
            raise InputError(f"there is no {noun} '{name}'. {suggest(name, names)}".rstrip("?"))
    if missing := [name for name in names if name not in given]:
        raise InputError(f"{noun} '{missing[0]}' is not given")
    return [given[name] for name in names]


def _typed(tensor: GivenTensor, argument: Argument) -> Tensor:
    """Let the signature settle what the spelling left open: a number's type, an integer's sign."""
    if isinstance(tensor, IgnoredOutput):
        raise InputError("only an output can be (ignored)")
    if isinstance(tensor, BareNumber):
        if argument.type is None or argument.type.shape:
            raise InputError(f"{tensor.value} needs a type, as in {argument.type or 'f32'}=…")
        parse_values(argument.type, tensor.value)
        return LiteralTensor(type=argument.type, values=tensor.value)
    dtype = argument.type.dtype if argument.type else tensor.type.dtype
    if tensor.signless and dtype.differs_only_in_sign(tensor.type.dtype):
        return tensor.replace(type=tensor.type.with_dtype(dtype))
    return tensor


def _check_input(
    index: int, given: TensorType, wanted: Argument, as_built: Sequence[Argument]
) -> None:
    dtypes = {argument.type.dtype for argument in (wanted, *as_built) if argument.type}
    if wanted.type and not (wanted.type.admits_shape(given.shape) and given.dtype in dtypes):
        raise InputError(f"input {wanted.name or index} is {given}, but must be {wanted.type}")


def misfit(problem: InputError) -> Failure:
    """Describe what `bind_case` has refused."""
    return Failure.of(Fault.REFUSED, str(problem), cause="the case does not fit its function")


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
    """Choose one size for each named dimension: the largest that any of its places would get."""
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
    allowed = argument.sizes[axis] if argument.sizes else AllowedSizes()
    usual = AllowedSizes()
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
    """Work out a size such as `2*n` or `past + seq`, without running any code."""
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
