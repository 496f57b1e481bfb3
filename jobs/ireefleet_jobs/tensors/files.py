"""Tensors in files: `.npy`, one array of an `.npz`, and ONNX's `.pb`."""

import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import IO, Any, Literal

import numpy as np

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType, dtype_of

TensorFormat = Literal["raw", "npy", "npz", "pb"]

_PARSED_UP_TO = 16 << 20
CHUNK = 1 << 18
"""Elements."""


def read_type(file: IO[bytes], format: TensorFormat, member: str = "") -> TensorType:
    """The type of the tensor in a self-describing file, once the file is seen to be whole.

    An `.npy` file is read from where it stands, and is left at the start of the values.
    """
    if format == "pb":
        return _read_onnx_type(file)
    if format == "npz":
        with _archive(file) as archive, archive.open(f"{member}.npy") as inner:
            return _read_npy_type(inner, archive.getinfo(inner.name).file_size)
    start = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(start)
    return _read_npy_type(file, size)


def read_array(file: IO[bytes], format: TensorFormat, type: TensorType, member: str = "") -> Array:
    """The tensor in a file whose type is known, in native byte order."""
    if format == "raw":
        return type.view(file.read(type.byte_size))
    if format == "pb":
        return _read_onnx(file)
    if format == "npz":
        with _archive(file) as archive, archive.open(f"{member}.npy") as inner:
            array = np.lib.format.read_array(inner, allow_pickle=False)
    else:
        array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def read_chunks(
    file: IO[bytes], format: TensorFormat, type: TensorType, member: str = ""
) -> Iterator[Array]:
    """Read an array flat and a few elements at a time, wherever the format allows that."""
    with ExitStack() as stack:
        if format == "npz":
            file = stack.enter_context(stack.enter_context(_archive(file)).open(f"{member}.npy"))
        is_in_order, stored = format != "pb" and not type.dtype.is_packed, type.dtype.numpy
        beginning = file.tell()
        if format in ("npy", "npz"):
            _, is_column_major, stored = _read_npy_header(file)
            if not (is_in_order := not is_column_major):
                file.seek(beginning)
        if not is_in_order:
            flat = read_array(file, "npy" if format == "npz" else format, type).flat
            yield from (flat[start : start + CHUNK] for start in range(0, type.count, CHUNK))
            return
        for start in range(0, type.count, CHUNK):
            data = file.read(min(CHUNK, type.count - start) * type.dtype.size)
            yield np.frombuffer(data, stored).astype(type.dtype.numpy, copy=False)


def npz_members(file: IO[bytes]) -> list[str]:
    with _archive(file) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


@contextmanager
def _archive(file: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, EOFError):
        raise InputError("it is not a whole .npz file. Write it with numpy.savez.") from None


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, "np.dtype[Any]"]:
    try:
        major, _ = np.lib.format.read_magic(file)
        read_header = (
            np.lib.format.read_array_header_1_0
            if major == 1
            else np.lib.format.read_array_header_2_0
        )
        return read_header(file)
    except (ValueError, SyntaxError, tokenize.TokenError):
        raise InputError("it is not a .npy file. Write it with numpy.save.") from None


def _read_npy_type(file: IO[bytes], size: int) -> TensorType:
    shape, _, dtype = _read_npy_header(file)
    if dtype.hasobject:
        raise InputError("it holds pickled objects, which are never loaded. Save a numeric array.")
    if dtype.kind == "V":
        raise InputError(
            "it does not record its element type. Write the array with tofile(), "
            "and name the type, as in 2x3xbf16=@data.bin."
        )
    type = TensorType(shape, dtype_of(dtype)).within_limits()
    if min(shape, default=0) < 0 or size - file.tell() < type.byte_size:
        raise InputError(f"it is too short for {type}, so it was truncated. Save it again.")
    return type


# TensorProto.DataType, with the field that holds the values when `raw_data` does not.
_ONNX_TYPES = {
    1: ("f32", "float_data"),
    2: ("ui8", "int32_data"),
    3: ("i8", "int32_data"),
    4: ("ui16", "int32_data"),
    5: ("i16", "int32_data"),
    6: ("i32", "int32_data"),
    7: ("i64", "int64_data"),
    9: ("i1", "int32_data"),
    10: ("f16", "int32_data"),
    11: ("f64", "double_data"),
    12: ("ui32", "uint64_data"),
    13: ("ui64", "uint64_data"),
    14: ("complex<f32>", "float_data"),
    15: ("complex<f64>", "double_data"),
    16: ("bf16", "int32_data"),
    17: ("f8E4M3FN", "int32_data"),
    18: ("f8E4M3FNUZ", "int32_data"),
    19: ("f8E5M2", "int32_data"),
    20: ("f8E5M2FNUZ", "int32_data"),
}
ONNX_DTYPES = {code: DTYPES[name] for code, (name, _) in _ONNX_TYPES.items()}


def _read_onnx_type(file: IO[bytes]) -> TensorType:
    """Protobuf can only be parsed whole. Of a large file, the fields before the values serve."""
    from google.protobuf.message import DecodeError

    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    if size <= _PARSED_UP_TO:
        return TensorType.of(_read_onnx(file))
    head = file.read(512)
    for length in range(len(head)):
        with suppress(DecodeError):
            tensor = _tensor_proto().FromString(head[:length])
            if tensor.data_type in ONNX_DTYPES:
                type = TensorType(tuple(tensor.dims), ONNX_DTYPES[tensor.data_type]).within_limits()
                if type.count <= size <= 11 * type.byte_size + (1 << 20):  # A varint's bounds.
                    return type
    raise InputError("it is not a whole ONNX TensorProto. Write it with onnx.save_tensor.")


def _read_onnx(file: IO[bytes]) -> Array:
    from google.protobuf.message import DecodeError

    try:
        tensor = _tensor_proto().FromString(file.read())
        dtype, field = ONNX_DTYPES[tensor.data_type], _ONNX_TYPES[tensor.data_type][1]
    except (DecodeError, KeyError):
        raise InputError(
            "it is not an ONNX TensorProto of a numeric type, or it is truncated. "
            "Write it with onnx.save_tensor."
        ) from None
    type = TensorType(tuple(tensor.dims), dtype).within_limits()
    data = tensor.raw_data
    if not data:
        values = np.array(getattr(tensor, field), field.removesuffix("_data"))
        # Integer fields hold the bit patterns of whatever is narrower, small floats included.
        narrow = {"float_data": "f4", "double_data": "f8"}.get(field, f"u{dtype.size}")
        data = values.astype(narrow).tobytes()
    if len(data) != type.byte_size:
        raise InputError(f"it does not hold the values of a whole {type}. Save it again.")
    return type.view(data)


@cache
def _tensor_proto() -> Any:
    """The fields of `onnx.TensorProto` that hold a tensor, so that reading one needs no ONNX."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    one, many = field.LABEL_OPTIONAL, field.LABEL_REPEATED
    file = descriptor_pb2.FileDescriptorProto(name="tensor.proto")
    message = file.message_type.add(name="Tensor")
    for name, number, type, label in (
        ("dims", 1, field.TYPE_INT64, many),
        ("data_type", 2, field.TYPE_INT32, one),
        ("float_data", 4, field.TYPE_FLOAT, many),
        ("int32_data", 5, field.TYPE_INT32, many),
        ("int64_data", 7, field.TYPE_INT64, many),
        ("raw_data", 9, field.TYPE_BYTES, one),
        ("double_data", 10, field.TYPE_DOUBLE, many),
        ("uint64_data", 11, field.TYPE_UINT64, many),
    ):
        message.field.add(name=name, number=number, type=type, label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Tensor"))
