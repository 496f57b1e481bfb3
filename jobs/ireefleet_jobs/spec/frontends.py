"""The table of frontends: the kinds of source, and how to recognise each.

A new one is a row here, and a module of its name in `ireefleet_workers.frontends`.
"""

import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import PurePosixPath
from typing import IO

from ireefleet_jobs.base.text import encoding_of


class Route(StrEnum):
    """A way from a model to the compiler's input. The last two need the shapes of a case."""

    STOCK = "stock"
    DECOMPOSED = "decomposed"
    PINNED = "pinned"
    XLA = "xla"


@dataclass(frozen=True)
class FileFormat:
    description: str
    mark: bytes
    """A pattern for its first bytes."""
    suffixes: tuple[str, ...] = ()
    """Those that such a file may have."""


@dataclass(frozen=True)
class FrontendInfo:
    """What planning knows of one kind of source. The code that reads it is on the nodes."""

    name: str
    suffixes: tuple[str, ...]
    format: FileFormat | None = None
    """Where its files have a mark of their own."""
    extra: str = ""
    """The install extra that brings its framework."""
    distributions: tuple[str, ...] = ()
    """What a node must have installed. `a|b` is one that may go by either name."""
    optional_distributions: tuple[str, ...] = ()
    """What changes its answers where it is installed."""
    packages: tuple[str, ...] = ()
    """An exception out of one of these is the framework's word on a model, and no bug of ours."""
    fallbacks: tuple[Route, ...] = ()
    """What to try, in order, when the stock route does not import or does not compile."""
    engine: str = ""
    """What runs parts of such a model, if `explain` can cut it without going through MLIR."""
    takes_constants: bool = False
    """Its graph can be given values to write into a part."""
    is_traced: bool = False
    """A model in code has no signature until it is called, so the cases' inputs give it one."""
    is_only_data: bool = False
    """Its files can carry no code of their author's, so they may come from a hub."""

    @property
    def has_framework(self) -> bool:
        """Whether a framework reads its sources, and so also gives the reference outputs."""
        return bool(self.distributions)


_TABLE = (
    FrontendInfo(
        "mlir",
        (".mlir", ".mlirbc"),
        FileFormat("MLIR bytecode", rb"ML\xefR", (".mlir", ".mlirbc")),
        packages=("iree",),
    ),
    FrontendInfo(
        "vmfb",
        (".vmfb",),
        FileFormat("a compiled IREE module", rb"PK\x03\x04.{26}module\.fb|.{8}IREE", (".vmfb",)),
    ),
    FrontendInfo(
        "tensorflow",
        (".py", ".keras", ".h5"),
        extra="tf",
        distributions=("tensorflow|tensorflow-cpu|tf-nightly", "keras"),
        packages=("tensorflow", "keras", "google"),
        fallbacks=(Route.PINNED, Route.XLA),
    ),
    FrontendInfo(
        "tflite",
        (".tflite",),
        FileFormat("a TFLite model", rb"....TFL3", (".tflite",)),
        extra="tflite",
        distributions=("tosa-converter-for-tflite", "ai-edge-litert"),
        packages=("ai_edge_litert", "tosa_converter_for_tflite", "flatbuffers"),
        fallbacks=(Route.PINNED,),
        is_only_data=True,
    ),
    FrontendInfo(
        "onnx",
        (".onnx",),
        FileFormat(
            "an ONNX model", rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", (".onnx", ".pb")
        ),
        extra="onnx",
        engine="onnxruntime",
        takes_constants=True,
        distributions=("onnx", "onnxruntime|onnxruntime-gpu"),
        packages=("onnx", "onnxruntime", "google"),
        fallbacks=(Route.PINNED,),
        is_only_data=True,
    ),
    FrontendInfo(
        "torch",
        (".pt2", ".py"),
        extra="torch",
        engine="PyTorch",
        distributions=("torch", "iree-turbine"),
        packages=("torch",),
        fallbacks=(Route.DECOMPOSED,),
        is_traced=True,
    ),
    FrontendInfo(
        "jax",
        (".jaxexport", ".py"),
        extra="jax",
        distributions=("jax", "jaxlib", "flatbuffers"),
        packages=("jax", "jaxlib"),
        fallbacks=(Route.PINNED,),
        is_traced=True,
    ),
    FrontendInfo(
        "hf",
        (),
        extra="hf",
        engine="PyTorch",
        distributions=("transformers", "torch", "iree-turbine"),
        optional_distributions=("tokenizers", "pillow", "soundfile", "soxr", "torchvision", "timm"),
        packages=("transformers", "safetensors"),
        fallbacks=(Route.DECOMPOSED,),
    ),
)
FRONTENDS = {frontend.name: frontend for frontend in _TABLE}
NUMPY = "numpy"
"""Stands for a frontend in a `reference`, whose function is only ever called."""
SAVED_MODEL, HUB_CONFIG = "saved_model.pb", "config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
HUB_PREFIX = "hf:"
RECORDED_CALLS = ".npz"
"""The suffix of a `reference` that holds what a function in its submitter's process gave."""

_FORMATS = (
    *(frontend.format for frontend in _TABLE if frontend.format),
    FileFormat("a zip archive", rb"PK\x03\x04", (".pt2", ".keras", ".jaxexport", ".vmfb")),
    FileFormat("an HDF5 file", rb"\x89HDF", (".h5",)),
    FileFormat("a numpy array", rb"\x93NUMPY"),
    FileFormat("a web page", rb"\s*<(?i:!doctype|html)"),
)
_TEXT = FileFormat("text", b"", (".mlir", ".mlirbc", ".py"))
_ARCHIVES = {
    ".keras": ("config.json", "Write it with Keras's model.save"),
    ".pt2": ("archive_format", "Write it with torch.export.save"),
    ".jaxexport": ("names.json", "Give the function itself, as file.py:name"),
}
"""A member that each kind has, and what to do about a file that lacks it."""
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w., \t]+)", re.MULTILINE)
_FRONTEND_OF_PACKAGES = {
    "tensorflow": {b"tensorflow", b"keras", b"tf_keras"},
    "jax": {b"jax", b"flax", b"equinox"},
    "torch": {b"torch", b"torchvision", b"timm", b"transformers"},
}


def is_code(name: str) -> bool:
    """Whether loading this file can run Python code of its author's."""
    return name.lower().endswith((".py", ".keras", ".h5", ".pt2"))


def names_a_model(text: str) -> bool:
    """Whether a reference that is written as plain text is a model, and no function or target."""
    if ".py" in PurePosixPath(text).name:
        return False
    suffixes = tuple(suffix for each in _TABLE for suffix in each.suffixes)
    return text.startswith(HUB_PREFIX) or "/" in text or text.lower().endswith(suffixes)


def is_mlir_text(source: object) -> bool:
    return isinstance(source, str) and bool(re.search(r"\n|func\.func |^\s*module\b.*\{", source))


def split_source(source: str) -> tuple[str, str]:
    """The path and the `Name` of `file.py:Name`; the name is empty for other sources."""
    match = re.fullmatch(r"(.*\.py):([\w.]+)", source)
    return (match[1], match[2]) if match else (source, "")


def install_command(frontend: str) -> str:
    command = f"pip install 'ireefleet[{FRONTENDS[frontend].extra}]'"
    return f"{command} (on Python 3.13 or older)" if frontend == "tflite" else command


def frontend_of(name: str) -> FrontendInfo:
    suffix = PurePosixPath(name).suffix.lower()
    for frontend in FRONTENDS.values():
        if suffix in frontend.suffixes:
            return frontend
    known = ", ".join(dict.fromkeys(s for each in FRONTENDS.values() for s in each.suffixes))
    raise ValueError(
        f"{name} is not a known kind of source. Give a file that ends in {known}, "
        "a SavedModel's or a Hugging Face model's folder, or state its `frontend` in a job file."
    )


def frontend_of_code(scripts: Iterable[bytes]) -> str:
    """Choose a frontend by the first framework that the Python files import."""
    for script in scripts:
        named = {word for line in _IMPORT.findall(script) for word in re.findall(rb"\w+", line)}
        for frontend, packages in _FRONTEND_OF_PACKAGES.items():
            if named & packages:
                return frontend
    return "tensorflow"


def name_for(frontend: FrontendInfo, name: str, head: bytes) -> str:
    """The file's name, with one of the frontend's suffixes added if need be: tools go by it."""
    if PurePosixPath(name).suffix.lower() in frontend.suffixes:
        return name
    format = _format_of(head)
    fitting = [each for each in frontend.suffixes if not format or each in format.suffixes]
    if format and not fitting:
        raise ValueError(
            f"{name} is {format.description}, which the {frontend.name} frontend does not read. "
            "Change `frontend`, or remove it."
        )
    return name + fitting[0]


def check_content(name: str, file: IO[bytes]) -> None:
    """Refuse a model file that is plainly not what its name says."""
    head = file.read(512)
    suffix = PurePosixPath(name).suffix.lower()
    if not head or (not head.strip() and len(head) < 512):
        raise ValueError(f"{name} is empty. Export or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    format = _format_of(head)
    if format and suffix not in format.suffixes:
        raise ValueError(
            f"{name} is {format.description}, not a {suffix} file. Give it its true suffix, or "
            "export it again."
        )
    if suffix in _ARCHIVES:
        _check_archive(name, suffix, file)
    elif not format and suffix not in (".onnx", ".pb"):  # Protobuf has no sure mark.
        raise ValueError(f"{name} is not a {suffix} file, or is damaged. Export it again.")


def _format_of(head: bytes) -> FileFormat | None:
    for format in _FORMATS:
        if re.match(format.mark, head, re.DOTALL):
            return format
    text = head.decode(encoding_of(head), errors="replace")
    return None if re.search(r"[\x00-\x08\x0e-\x19]", text) else _TEXT


def _check_archive(name: str, suffix: str, file: IO[bytes]) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = {PurePosixPath(member).name for member in archive.namelist()}
    except zipfile.BadZipFile:
        raise ValueError(f"{name} is truncated or damaged. Export or download it again.") from None
    member, advice = _ARCHIVES[suffix]
    if member not in members:
        raise ValueError(f"{name} is an archive, but not a {suffix} file. {advice}.")
