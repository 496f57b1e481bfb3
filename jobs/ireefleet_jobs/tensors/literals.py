"""The values in a tensor literal: what follows `=` in `2x2xf32=[1 2][3 4]`."""

import math
import re
from functools import lru_cache
from itertools import islice

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.text import counted, shorten
from ireefleet_jobs.tensors.types import Array, DType, TensorType

_TOKEN = re.compile(r"[^\s,\[\]]+")
_SHORT = 256
_BATCH = 1 << 16
_BOOLEANS = {"0": False, "00": False, "false": False, "1": True, "01": True, "true": True}


def parse_values(type: TensorType, text: str) -> Array:
    """The array that the text spells. One value fills the tensor, and none means zeros."""
    return (_remembered if len(text) < _SHORT else _parse)(type, text)


def _parse(type: TensorType, text: str) -> Array:
    text = text.replace("−", "-")
    if re.search(r"\d,\d", text) and re.search(r"[\w.]\s+[-+\w.]", text):
        raise InputError(
            f"'{shorten(text, 40)}' separates values by both commas and spaces, so a comma may be "
            "a decimal mark. Write decimals with a point, and use one separator."
        )
    count = sum(1 for _ in _TOKEN.finditer(text))
    if count not in (0, 1, type.count):
        raise InputError(
            f"{type} holds {counted(type.count, 'value')}, but {count} are given. "
            "Give them all, or one to fill the tensor."
        )
    _check_rows(type, text)
    # In batches, since a token as a Python object is fifty times the size of its text.
    values = np.zeros(count or 1, type.dtype.numpy)
    tokens = _TOKEN.finditer(text)
    for start in range(0, count, _BATCH):
        batch = [token[0] for token in islice(tokens, _BATCH)]
        values[start : start + _BATCH] = _convert(batch, type.dtype)
    values.flags.writeable = False
    if len(values) == type.count:
        return values.reshape(type.static_shape)
    return np.broadcast_to(values[0], type.static_shape)


_remembered = lru_cache(maxsize=4096)(_parse)


def show_values(array: Array) -> str:
    """The array's values in the spelling that `parse_values` reads back exactly."""
    if array.ndim > 1:
        return "".join(f"[{show_values(part)}]" for part in array)
    return " ".join(show_element(element) for element in array.reshape(-1))


def show_element(element: "np.generic") -> str:
    if isinstance(element, np.bool_):
        return str(int(element))
    return str(element).strip("()").removesuffix(".0")


def _check_rows(type: TensorType, text: str) -> None:
    """Refuse brackets that draw another shape than the type's, such as its transpose."""
    rows = re.findall(r"\[([^\[\]]*)\]", text)
    if text.count("[") != text.count("]"):
        raise InputError(f"the brackets in '{shorten(text, 40)}' are not balanced.")
    if len(rows) > 1 and len(type.shape) > 1 and type.count:
        whole_rows = {math.prod(type.static_shape[start:]) for start in range(len(type.shape))}
        for row in rows:
            if (length := len(_TOKEN.findall(row))) not in whole_rows:
                raise InputError(
                    f"a row of {type} has {counted(type.static_shape[-1], 'value')}, but "
                    f"[{shorten(row, 40)}] has {length}. Correct the shape or the brackets."
                )


def _convert(tokens: list[str], dtype: DType) -> Array:
    if dtype.kind in ("int", "uint"):
        # Through unsigned bits, because a signless `i8` may be written as -56 or as 200.
        bits = [_integer(token, dtype) % (1 << dtype.bits) for token in tokens]
        return np.array(bits, f"u{dtype.size}").view(dtype.numpy)
    wide = np.array([_number(token, dtype) for token in tokens])
    with np.errstate(over="ignore", invalid="ignore"):
        values = wide.astype(dtype.numpy)
    if len(lost := np.flatnonzero(np.isfinite(wide) & ~np.isfinite(values))):
        raise InputError(f"{tokens[lost[0]]} does not fit in {dtype}. Use a wider type.")
    return values


def _integer(token: str, dtype: DType) -> int:
    try:
        value = int(token, 16) if "0x" in token.lower() else int(re.sub(r"\.0*$", "", token))
    except ValueError:
        raise InputError(
            f"'{shorten(token, 40)}' is not an integer, which {dtype} needs."
        ) from None
    bits = dtype.bits
    if not (0 if dtype.kind == "uint" else -(1 << bits - 1)) <= value < 1 << bits:
        raise InputError(f"{shorten(token, 40)} does not fit in {dtype}. Use another type.")
    return value


def _number(token: str, dtype: DType) -> bool | float | complex:
    try:
        if dtype.kind == "bool":
            return _BOOLEANS[token.lower()]
        if dtype.kind == "complex":
            return complex(token)
        value = float.fromhex(token) if "0x" in token.lower() else float(token)
    except (KeyError, ValueError, OverflowError):
        example = {"bool": "0 or 1", "complex": "1+2j"}.get(dtype.kind, "1.5, -2e-3, nan or inf")
        raise InputError(
            f"'{shorten(token, 40)}' is not a value of {dtype}. Write it like {example}."
        ) from None
    if math.isinf(value) and "inf" not in token.lower():
        raise InputError(f"{shorten(token, 40)} does not fit in {dtype}.")
    return value
