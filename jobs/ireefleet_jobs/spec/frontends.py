"""The kinds of source, and how to recognise each from its name and its first bytes."""

import re
import zipfile
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePosixPath
from typing import IO

from ireefleet_jobs.base.text import encoding_of


class Route(StrEnum):
    """A way from a model to the compiler's input. The later ones need the shapes of a case."""

    STOCK = "stock"
    PINNED = "pinned"
    XLA = "xla"


@dataclass(frozen=True)
class Frontend:
    name: str
    suffixes: tuple[str, ...]
    extra: str = ""
    """The install extra that brings its framework, which also gives reference outputs."""
    fallbacks: tuple[Route, ...] = ()
    """What to try, in order, when the stock route does not import or does not compile."""


FRONTENDS = {
    frontend.name: frontend
    for frontend in (
        Frontend("mlir", (".mlir", ".mlirbc")),
        Frontend("vmfb", (".vmfb",)),
        Frontend("tensorflow", (".py", ".keras"), "tf", (Route.PINNED, Route.XLA)),
        Frontend("onnx", (".onnx",), "onnx", (Route.PINNED,)),
        Frontend("tflite", (".tflite",), "tflite", (Route.PINNED,)),
        Frontend("torch", (".pt2",), "torch"),
    )
}
SAVED_MODEL = "saved_model.pb"

# What a file's first bytes show it to be, and the suffixes that such a file may have.
_CONTENTS = (
    (rb"ML\xefR", "MLIR bytecode", (".mlir", ".mlirbc")),
    (rb"....TFL3", "a TFLite model", (".tflite",)),
    (rb"PK\x03\x04.{26}module\.fb|.{8}IREE", "a compiled IREE module", (".vmfb",)),
    (rb"PK\x03\x04", "a zip archive", (".pt2", ".keras", ".vmfb")),
    (rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", "an ONNX model", (".onnx", ".pb")),
    (rb"\x89HDF", "an HDF5 file", ()),
    (rb"\x93NUMPY", "a numpy array", ()),
    (rb"\s*<(?i:!doctype|html)", "a web page", ()),
)
_ARCHIVE_MEMBERS = {".keras": "config.json", ".pt2": "archive_format"}


def is_code(name: str) -> bool:
    """Whether loading this file can run Python code of its author's."""
    return name.lower().endswith((".py", ".keras", ".pt2"))


def is_mlir_text(source: object) -> bool:
    return isinstance(source, str) and bool(re.search(r"\n|func\.func |^\s*module\b.*\{", source))


def split_source(source: str) -> tuple[str, str]:
    """The path and the `Name` of `file.py:Name`; the name is empty for other sources."""
    match = re.fullmatch(r"(.*\.py):([\w.]+)", source)
    return (match[1], match[2]) if match else (source, "")


def install_command(frontend: str) -> str:
    command = f"pip install 'ireefleet[{FRONTENDS[frontend].extra}]'"
    return f"{command} (on Python 3.13 or older)" if frontend == "tflite" else command


def frontend_of(name: str) -> Frontend:
    suffix = PurePosixPath(name).suffix.lower()
    for frontend in FRONTENDS.values():
        if suffix in frontend.suffixes:
            return frontend
    known = ", ".join(suffix for each in FRONTENDS.values() for suffix in each.suffixes)
    raise ValueError(
        f"{name} is not a known kind of source. Give a file that ends in {known}, "
        "or a SavedModel folder."
    )


def check_content(name: str, file: IO[bytes]) -> None:
    """Refuse a model file that is plainly not what its name says."""
    head, suffix = file.read(512), PurePosixPath(name).suffix.lower()
    if not head or (not head.strip() and len(head) < 512):
        raise ValueError(f"{name} is empty. Export or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    what, suffixes = _content_of(head)
    if suffixes is not None and suffix not in suffixes:
        raise ValueError(
            f"{name} is {what}, not a {suffix} file. Give it its true suffix, or export it again."
        )
    if suffix in _ARCHIVE_MEMBERS:
        _check_archive(name, suffix, file)
    elif suffixes is None and suffix not in (".onnx", ".pb"):  # Protobuf has no sure mark.
        raise ValueError(f"{name} is not a {suffix} file, or is damaged. Export it again.")


def _content_of(head: bytes) -> tuple[str, tuple[str, ...] | None]:
    for mark, what, suffixes in _CONTENTS:
        if re.match(mark, head, re.DOTALL):
            return what, suffixes
    is_text = encoding_of(head) != "utf-8" or not re.search(rb"[\x00-\x08\x0e-\x19]", head)
    return ("text", (".mlir", ".mlirbc", ".py")) if is_text else ("unknown", None)


def _check_archive(name: str, suffix: str, file: IO[bytes]) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {PurePosixPath(member).name for member in archive.namelist()}
    except zipfile.BadZipFile:
        raise ValueError(f"{name} is truncated or damaged. Export or download it again.") from None
    if _ARCHIVE_MEMBERS[suffix] not in members:
        saver = "torch.export.save" if suffix == ".pt2" else "Keras's model.save"
        raise ValueError(f"{name} is an archive, but not a {suffix} file. Write it with {saver}.")
