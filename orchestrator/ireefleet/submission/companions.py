"""Files that belong to a model although no job names them."""

import mmap
import os
import re
from collections.abc import Collection
from pathlib import Path

from ireefleet.submission.local_imports import local_imports
from ireefleet_jobs.spec.job_spec import Case, Program

ONNX_TEST_MODEL, DATA_SET = "model.onnx", "test_data_set_"

# A `location` entry of a tensor's `external_data`, as protobuf lays it out.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")


def companions_of(source: Path, symbol: str) -> list[Path]:
    """The files beside a source that it cannot be read without."""
    if not source.is_file() or not source.stat().st_size:
        return []
    if source.suffix.lower() == ".py":
        return local_imports(source, symbol)
    return _external_data(source) if source.suffix.lower() == ".onnx" else []


def owner_of_data_sets(names: Collection[str]) -> str | None:
    """Of a folder's files, the model that its data sets are for, if that is clear."""
    models = [name for name in names if name.lower().endswith(".onnx") and name[0] != "."]
    if ONNX_TEST_MODEL in models:
        return ONNX_TEST_MODEL
    return models[0] if len(models) == 1 else None


def with_data_sets(program: Program, source: Path) -> Program:
    """Give an ONNX model that states no case one for each data set beside it.

    The source may also be a folder in ONNX's test layout, which stands for its model.
    """
    if os.path.isfile(source / ONNX_TEST_MODEL):  # noqa: PTH113 - it may be no usable path.
        program = program.replace(name=program.name or source.name)
        source = source / ONNX_TEST_MODEL
        program = program.replace(source=str(source))
    if program.case or source.suffix.lower() != ".onnx":
        return program
    data_sets = _in_order(source.parent, f"{DATA_SET}*/")
    if not data_sets or owner_of_data_sets(os.listdir(source.parent)) != source.name:  # noqa: PTH208
        return program
    cases = tuple(
        Case(
            name=data.name,
            inputs=_in_order(data, "input_*.pb"),
            expect=_in_order(data, "output_*.pb") or None,
        )
        for data in data_sets
    )
    return program.replace(case=cases)


def _in_order(parent: Path, pattern: str) -> list[Path]:
    return sorted(parent.glob(pattern), key=lambda path: (len(path.name), path.name))


def _external_data(model: Path) -> list[Path]:
    """Found by pattern, since a client may have no ONNX. The importer names any that is missing."""
    names = set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for end, varint in [(match.end(), match[1]) for match in _ONNX_LOCATION.finditer(data)]:
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint))
            names.add(data[end : end + length].decode(errors="replace"))
    inside = [
        n for n in names if n.isprintable() and not n.startswith("/") and ".." not in n.split("/")
    ]
    return [model.parent / name for name in sorted(inside) if (model.parent / name).is_file()]
