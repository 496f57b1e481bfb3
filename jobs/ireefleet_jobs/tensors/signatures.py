"""What a program's functions take and return, and how to read that from MLIR's types."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import field_serializer

from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.sources import StoredTensor, Tensor
from ireefleet_jobs.tensors.types import DTYPES, TensorType, dtype_named

_TORCH_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}


class AllowedSizes(Value):
    """The sizes worth trying for a dynamic dimension: `first`, `first + step`, … up to `most`."""

    first: int = 2
    step: int = 1
    most: int | None = None

    @property
    def least(self) -> int:
        """A size of 1 is allowed too, unless the model says where its sizes start."""
        return 1 if self.replace(most=None) == AllowedSizes() else self.first

    def admits(self, size: int) -> bool:
        return size in range(self.least, (self.most or size) + 1, self.step)

    def __str__(self) -> str:
        span = f"from {self.least} to {self.most}" if self.most else f"at least {self.least}"
        return span if self.step == 1 else f"{span}, in steps of {self.step}"


class Leeway(Value):
    """How far a reference's own answer moves when the last bits of its inputs change."""

    atol: float
    most_inexact: float
    """The share of elements that may need this tolerance."""
    precision: str = ""
    """Set if it is rather how far the answer moves when the reference computes in this type."""
    deviation: float | None = None
    """The most that the standard deviation of the errors may be."""


class Selection(Value):
    """The values that an output of indices selects from, such as the scores of a top-k."""

    scores: StoredTensor
    axis: int


class Argument(Value):
    """One input or output of a function."""

    type: TensorType | None = None
    """None where the type is not one that can be checked."""
    scalar: bool = False
    """Passed as a plain number, not as a tensor."""
    name: str = ""
    dims: tuple[str, ...] = ()
    """The model's names for the dimensions. Inputs must agree wherever a name recurs."""
    sizes: tuple[AllowedSizes, ...] = ()
    """For each dimension, if the model restricts them."""
    quantized: bool = False
    """Its integers stand for real values, so random ones may take their whole range."""
    example: Tensor | None = None
    """Of an input: what a default case passes, where the model would refuse random values."""
    computed_in: str = ""
    """Of an output: a narrower type of float that the model uses on the way to it."""
    step: float = 0
    """Of an output that the model has quantized: the size of one step, which is 1 for integers."""
    is_deep: bool = False
    """Of an output: it comes from a whole network, over whose layers rounding builds up."""
    leeway: Leeway | None = None
    selection: Selection | None = None
    """These two are of an output in one call, as its reference found them."""

    @field_serializer("example")
    def _whole_example(self, example: Tensor | None) -> dict[str, Any] | None:
        """Results are stored without their defaults, but its `kind` is needed to read it."""
        return example.model_dump() if example else None

    @property
    def limits(self) -> dict[int, AllowedSizes]:
        """Give the open axes that do not take every size."""
        pairs = zip(self.type.shape if self.type else (), self.sizes, strict=False)
        return {
            axis: allowed
            for axis, (size, allowed) in enumerate(pairs)
            if size is None and allowed != AllowedSizes()
        }

    def __str__(self) -> str:
        type = "unknown" if self.type is None else f"{self.type}{' scalar' if self.scalar else ''}"
        return f"{self.name}: {type}" if self.name else type


class Function(Value):
    name: str
    inputs: tuple[Argument, ...]
    outputs: tuple[Argument, ...]
    defect: str = ""
    """Why it must not be called, with the next step."""
    assertions: int = 0
    """How many `check.expect_*` its source has, with those of the functions that it calls."""
    has_loop: bool = False
    """Its MLIR has a loop, whose count an input may give."""

    @property
    def is_dynamic(self) -> bool:
        """Whether a call has any say in the shapes."""
        return any(each.type is None or not each.type.is_static for each in self.inputs)

    def converted(self, conversions: Mapping[str, str]) -> "Function":
        """This function after the compiler has replaced some element types by others."""

        def convert(argument: Argument) -> Argument:
            if argument.type is None or argument.type.dtype.name not in conversions:
                return argument
            dtype = DTYPES[conversions[argument.type.dtype.name]]
            return argument.replace(type=argument.type.with_dtype(dtype))

        return self.replace(
            inputs=tuple(map(convert, self.inputs)), outputs=tuple(map(convert, self.outputs))
        )

    def converted_inside(self, conversions: Mapping[str, str]) -> "Function":
        """The same for the torch ABI, which the compiler builds before it replaces any type.

        Such a function asks for the old type and reads those bytes as the new one, so there is
        no type that a caller could rightly pass.
        """
        types = (each.type.dtype.name for each in (*self.inputs, *self.outputs) if each.type)
        if (old := next((name for name in types if name in conversions), None)) is None:
            return self
        new = conversions[old]
        verb = "demote" if DTYPES[new].size < DTYPES[old].size else "promote"
        return self.replace(
            defect=f"{self.name} takes or returns {old}. In a module from ONNX or PyTorch, IREE "
            f"{verb}s that to {new} but not in the signature, and so misreads the bytes. Export "
            f"the model with {new}, or pass --iree-input-{verb}-{old}-to-{new}=false on a device "
            f"that has {old}."
        )

    def __str__(self) -> str:
        inputs, outputs = (", ".join(map(str, side)) for side in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"


def not_a_tensor(side: str, name: str, kind: str) -> str:
    """The defect of a function whose input or output is of another kind, such as a sequence."""
    return (
        f"The {side} {name} is {kind}, and IREE takes and gives only numeric tensors. "
        "Export the model with a tensor in its place."
    )


def is_internal(function_name: str) -> bool:
    """Whether an export is the compiler's or an importer's plumbing, not the user's function."""
    return function_name in ("__init", "__deinit", "session_initializer") or "$" in function_name


def parse_arguments(types: str) -> tuple[Argument, ...]:
    """The arguments in a list of MLIR types, with tuples flattened as IREE flattens them."""
    arguments: list[Argument] = []
    for text in split_outside_brackets(types):
        if text.startswith("tuple<"):
            arguments += parse_arguments(text[len("tuple<") : -1])
        else:
            arguments.append(_parse_type(text))
    return tuple(arguments)


def parse_declaration(name: str, declaration: str) -> Function | None:
    """The function in a module's `iree.abi.declaration`."""
    match = re.fullmatch(r'a?sync func @(?:"[^"]*"|[^(]*)\((.*)\) -> \((.*)\)', declaration)
    if not match:
        return None

    def types(side: str) -> str:
        # The type proper has lost its sign, which only the encoding attribute keeps.
        found = (
            re.search(r"iree\.abi\.encoding = (tensor<\S*>)", part)
            or re.search(r": (.*?)(?: \{.*)?$", part)
            for part in split_outside_brackets(side)
        )
        return ", ".join(type[1] if type else "?" for type in found)

    return Function(
        name=name, inputs=parse_arguments(types(match[1])), outputs=parse_arguments(types(match[2]))
    )


def split_outside_brackets(text: str) -> list[str]:
    """The parts of a comma-separated list whose parts may hold commas inside brackets."""
    parts, depth, start = [], 0, 0
    for match in re.finditer(r'"(?:\\.|[^"\\])*"|->|[<\[({,})\]>]', text):
        if match[0] in ("<", "[", "(", "{"):
            depth += 1
        elif match[0] in (">", "]", ")", "}"):
            depth -= 1
        elif match[0] == "," and depth == 0:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in (*parts, text[start:]) if part.strip()]


def _parse_type(text: str) -> Argument:
    try:
        if text.startswith("tensor<"):
            shaped = split_outside_brackets(text[len("tensor<") : -1])[0]
            return Argument(type=TensorType.parse(shaped))
        if match := re.fullmatch(r"!torch\.v?tensor<\[([\d?, ]*)\],\s*(.+)>", text):
            dims = re.findall(r"\d+|\?", match[1])
            return Argument(type=TensorType.parse("x".join([*dims, match[2]])))
        dtype = dtype_named(_TORCH_SCALARS.get(text, text))
        return Argument(type=TensorType((), dtype), scalar=True)
    except ValueError:
        return Argument()
