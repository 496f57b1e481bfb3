"""Files that belong to a model although no job names them."""

import ast
import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ireefleet_jobs.spec.job_spec import Case, Program

# A `location` entry of a tensor's `external_data`, as protobuf lays it out.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x07])")


def companions_of(source: Path) -> list[Path]:
    find = {".py": _local_imports, ".onnx": _external_data}.get(source.suffix.lower())
    return find(source) if find and source.is_file() and source.stat().st_size else []


def expand_onnx_test(program: Program, folder: Path) -> Program:
    """A folder in ONNX's test layout as its model, with a case for each data set."""

    def in_order(parent: Path, pattern: str) -> list[Path]:
        return sorted(parent.glob(pattern), key=lambda path: (len(path.name), path.name))

    cases = tuple(
        Case(
            name=data.name,
            inputs=in_order(data, "input_*.pb"),
            expect=in_order(data, "output_*.pb") or None,
        )
        for data in in_order(folder, "test_data_set_*")
    )
    name = program.name or folder.name
    return program.replace(name=name, source=str(folder / "model.onnx"), case=program.case or cases)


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


def _local_imports(script: Path) -> list[Path]:
    """The Python files beside a script that it imports, directly or through each other."""
    found = [script]
    for path in found:
        for name in _imported_names(path):
            package = sorted((script.parent / name).rglob("*.py"))
            for each in (script.with_name(f"{name}.py"), *package):
                if each.is_file() and each not in found:
                    found.append(each)
    return found[1:]


def _imported_names(path: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError, OSError):  # The importer will say what is wrong.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
