"""Element types and tensor types, spelled as `iree-run-module` spells them."""

import math
import re
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from pydantic_core import core_schema

from ireefleet_jobs.base.errors import InputError, suggest
from ireefleet_jobs.base.units import show_size

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"

MAX_TENSOR_BYTES = 2 << 30
MAX_RANK = 32
_WIDTHS = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True, eq=False)
class DType:
    """There is one of each, in `DTYPES`."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "complex"]
    size: int
    numpy_name: str
    hal_code: int
    """IREE's `iree_hal_element_type_t`."""
    rtol: float = 0.0
    """The default relative tolerance."""

    @property
    def bits(self) -> int:
        return self.hal_code & 0xFF

    @property
    def is_packed(self) -> bool:
        """IREE and raw files have several of them in a byte, the first lowest. numpy has one."""
        return self.bits < 8

    @property
    def is_exact(self) -> bool:
        return self.kind in ("bool", "int", "uint")

    @cached_property
    def is_native(self) -> bool:
        """Whether numpy knows the type without `ml_dtypes`."""
        return hasattr(np, self.numpy_name)

    @cached_property
    def numpy(self) -> "np.dtype[Any]":
        if self.is_native:
            return np.dtype(self.numpy_name)
        import ml_dtypes  # Takes most of a second, which few jobs need to pay.

        scalar: type[np.generic] = getattr(ml_dtypes, self.numpy_name)
        return np.dtype(scalar)

    def differs_only_in_sign(self, other: "DType") -> bool:
        return {self.kind, other.kind} == {"int", "uint"} and self.bits == other.bits

    def __reduce__(self) -> tuple[object, ...]:
        return dtype_named, (self.name,)

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("i1", "bool", 1, "bool", 0x13000008),
        *(DType(f"i{n}", "int", n // 8 or 1, f"int{n}", 0x10000000 | n) for n in _WIDTHS),
        *(DType(f"ui{n}", "uint", n // 8 or 1, f"uint{n}", 0x12000000 | n) for n in _WIDTHS),
        DType("f16", "float", 2, "float16", 0x21000010, 1e-2),
        DType("f32", "float", 4, "float32", 0x21000020, 1e-4),
        DType("f64", "float", 8, "float64", 0x21000040, 1e-8),
        DType("bf16", "float", 2, "bfloat16", 0x22000010, 4e-2),
        DType("f8E4M3FN", "float", 1, "float8_e4m3fn", 0x25000008, 2**-4),
        DType("f8E4M3FNUZ", "float", 1, "float8_e4m3fnuz", 0x27000008, 2**-4),
        DType("f8E5M2", "float", 1, "float8_e5m2", 0x24000008, 2**-3),
        DType("f8E5M2FNUZ", "float", 1, "float8_e5m2fnuz", 0x26000008, 2**-3),
        DType("complex<f32>", "complex", 8, "complex64", 0x23000040, 1e-4),
        DType("complex<f64>", "complex", 16, "complex128", 0x23000080, 1e-8),
    )
}
_BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DTYPES.values()}
_BY_SPELLING = (
    {name.lower(): dtype for name, dtype in DTYPES.items()}
    | _BY_NUMPY_NAME
    | {f"si{n}": DTYPES[f"i{n}"] for n in _WIDTHS}
    | {"index": DTYPES["i64"]}
)
BY_HAL_CODE = {dtype.hal_code: dtype for dtype in DTYPES.values()} | {
    0x11000000 | n: DTYPES[f"i{n}"] for n in _WIDTHS
}


def dtype_named(name: str) -> DType:
    if dtype := _BY_SPELLING.get(name.lower()):
        return dtype
    raise InputError(f"'{name}' is not a supported element type. {suggest(name, DTYPES)}")


@cache
def dtype_of(numpy_dtype: "np.dtype[Any]") -> DType:
    if dtype := _BY_NUMPY_NAME.get(numpy_dtype.name):
        return dtype
    raise InputError(
        f"arrays of {numpy_dtype} cannot be passed to IREE. Convert to a numeric or boolean type."
    )


def dtype_of_hal_code(code: int) -> DType:
    if dtype := BY_HAL_CODE.get(code):
        return dtype
    raise InputError(f"IREE's element type {code:#x} is not supported. Convert it in the program.")


@dataclass(frozen=True)
class TensorType:
    """A shape and an element type, such as `?x3xf32`. `None` is a dynamic dimension."""

    shape: tuple[int | None, ...]
    dtype: DType

    @staticmethod
    @lru_cache(maxsize=4096)
    def parse(text: str) -> "TensorType":
        match = re.fullmatch(r"((?:(?:[0-9]{1,19}|\?)[xX×])*)([a-zA-Z][\w<>]*)", text.strip())
        if not match:
            raise InputError(f"'{text[:60]}' is not a tensor type. Write it like 2x3xf32.")
        dims = re.findall(r"\d+|\?", match[1])
        return TensorType(tuple(None if d == "?" else int(d) for d in dims), dtype_named(match[2]))

    @staticmethod
    def of(array: Array) -> "TensorType":
        return TensorType(array.shape, dtype_of(array.dtype))

    @property
    def is_static(self) -> bool:
        return None not in self.shape

    @cached_property
    def static_shape(self) -> tuple[int, ...]:
        if not self.is_static:
            raise InputError(f"{self} has a dynamic size. Put a number in place of each '?'.")
        return tuple(size or 0 for size in self.shape)

    @cached_property
    def count(self) -> int:
        return math.prod(self.static_shape)

    @property
    def byte_size(self) -> int:
        return -(-self.count * self.dtype.bits // 8)

    def within_limits(self) -> "TensorType":
        """This type, if a tensor of it may be made."""
        if len(self.shape) > MAX_RANK:
            raise InputError(f"a tensor may have {MAX_RANK} dimensions, not {len(self.shape)}.")
        # Zero sizes count as one, since numpy refuses an absurd shape even when it is empty.
        if math.prod(size or 1 for size in self.static_shape) * self.dtype.size > MAX_TENSOR_BYTES:
            raise InputError(
                f"{self} is over the limit of {show_size(MAX_TENSOR_BYTES)} for one tensor. "
                "Use a smaller shape."
            )
        return self

    def admits_shape(self, shape: tuple[int | None, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            own in (None, other) for own, other in zip(self.shape, shape, strict=True)
        )

    def with_dtype(self, dtype: DType) -> "TensorType":
        return TensorType(self.shape, dtype)

    def view(self, data: bytes | bytearray | memoryview) -> Array:
        """Raw little-endian, row-major bytes as an array of this type."""
        if self.dtype.is_packed:
            bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            rows = bits.reshape(-1, self.dtype.bits)[: self.count]
            data = np.packbits(rows, axis=1, bitorder="little").tobytes()
        return np.frombuffer(data, self.dtype.numpy).reshape(self.static_shape)

    def __reduce__(self) -> tuple[object, ...]:
        return TensorType.parse, (str(self),)

    def __str__(self) -> str:
        return self._spelling

    @cached_property
    def _spelling(self) -> str:
        return "".join(f"{'?' if size is None else size}x" for size in self.shape) + self.dtype.name

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        from_text = core_schema.no_info_after_validator_function(
            cls.parse, core_schema.str_schema()
        )
        return core_schema.json_or_python_schema(
            json_schema=from_text,
            python_schema=core_schema.union_schema(
                [core_schema.is_instance_schema(cls), from_text]
            ),
            serialization=core_schema.to_string_ser_schema(when_used="always"),
        )


def as_array(tensor: Any) -> Array:
    """A framework's tensor. PyTorch's may need gradients, or have a type that numpy lacks."""
    if not hasattr(tensor, "detach"):
        return np.asarray(tensor)
    tensor, dtype = tensor.detach().cpu(), dtype_named(str(tensor.dtype).removeprefix("torch."))
    return np.asarray(tensor) if dtype.is_native else np.asarray(tensor.float()).astype(dtype.numpy)


def raw_bytes(array: Array) -> memoryview:
    """The array's elements as raw row-major bytes, without a copy where possible."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if array.itemsize == 1 and (dtype := dtype_of(array.dtype)).is_packed:
        bits = np.unpackbits(data[:, None], axis=1, count=dtype.bits, bitorder="little")
        data = np.packbits(bits, bitorder="little")
    return data.data
