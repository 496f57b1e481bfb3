"""The kinds of source, and how to recognise each from its name and first bytes."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from ireefleet_jobs.text import encoding_of


@dataclass(frozen=True)
class Frontend:
    name: str
    suffixes: tuple[str, ...]
    extra: str = ""
    """The install extra that brings its framework, which also gives reference outputs."""


FRONTENDS = {
    frontend.name: frontend
    for frontend in (
        Frontend("mlir", (".mlir", ".mlirbc")),
        Frontend("vmfb", (".vmfb",)),
        Frontend("tensorflow", (".py",), extra="tf"),
    )
}
SAVED_MODEL = "saved_model.pb"


def install_command(frontend: str) -> str:
    return f"pip install 'ireefleet[{FRONTENDS[frontend].extra}]'"


def frontend_of(name: str, head: bytes) -> Frontend:
    """The frontend for a file, unless its first bytes show that it is not what its name says."""
    suffix = PurePosixPath(name).suffix.lower()
    frontend = next((f for f in FRONTENDS.values() if suffix in f.suffixes), None)
    if frontend is None:
        known = ", ".join(suffix for f in FRONTENDS.values() for suffix in f.suffixes)
        raise ValueError(
            f"{name} is not a known kind of source. Give a file that ends in {known}, "
            "or a SavedModel folder."
        )
    check_content(name, head)
    is_text = b"\0" not in head or encoding_of(head) != "utf-8"
    if frontend.name == "mlir" and not is_text and not head.startswith(b"ML\xefR"):
        raise ValueError(f"{name} is neither MLIR text nor bytecode. Give it its true suffix.")
    return frontend


def check_content(name: str, head: bytes) -> None:
    if not head.strip():
        raise ValueError(f"{name} is empty. Export or download it again.")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
