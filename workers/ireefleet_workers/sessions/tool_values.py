"""Tensors and numbers as `iree-run-module` takes them, and as it gives them back."""

import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.tensors.files import read_type
from ireefleet_jobs.tensors.types import BY_HAL_CODE, DType, TensorType
from ireefleet_workers.runner.wire import Header, Payload

_SPELLINGS = {"complex<f32>": "cf64", "complex<f64>": "cf128"}
_PRINTED = re.compile(
    r"^result\[\d+\]: (?:hal\.buffer_view\n([\w]+)=|([if]\d+)=|(.*))", re.MULTILINE
)


def input_flags(
    inputs: Sequence[Header], tensors: Iterator[Payload]
) -> tuple[list[str], dict[str, Payload]]:
    """With the files that they name."""
    flags, files = [], dict[str, Payload]()
    for index, given in enumerate(inputs):
        if "number" in given:
            flags.append(f"--input={given['number']!r}")
            continue
        files[name := f"input_{index}.bin"] = next(tensors)
        element = BY_HAL_CODE[given["element"]].name
        type = "x".join([*map(str, given["shape"]), _SPELLINGS.get(element, element)])
        flags.append(f"--input={'&' * given.get('is_buffer', False)}{type}=@{name}")
    return flags, files


def fits_npy(output: Header) -> bool:
    """The tool writes no other types to such a file."""
    dtype = BY_HAL_CODE.get(output.get("element", 0))
    return "number" in output or (dtype is not None and dtype.is_native)


def npy_type(file: IO[bytes]) -> TensorType:
    """Leaves the file at the start of the values."""
    type = read_type(file, "npy")
    file.seek(-type.byte_size, 2)
    return type


def printed_types(printed: str) -> list[tuple[TensorType, bool]]:
    """Of each result that the tool has listed, with whether it is a plain number."""
    types = []
    for tensor, number, _ in _PRINTED.findall(printed):
        if not (tensor or number):
            raise InputError("the function returns something that is neither a tensor nor a number")
        spelled = tensor or number
        for ours, theirs in _SPELLINGS.items():
            spelled = spelled.replace(theirs, ours)
        types.append((TensorType.parse(spelled), bool(number)))
    return types


def number_in(data: bytes, dtype: DType) -> int | float:
    value = np.frombuffer(data, dtype.numpy)[0]
    return int(value) if dtype.is_exact else float(value)
