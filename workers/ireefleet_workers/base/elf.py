"""What a native program or library says of itself: its machine, and the libraries that it loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ireefleet_jobs.base.errors import InputError

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64", "EM_RISCV": "riscv64"}
_DT_RUNPATH = 29


@dataclass(frozen=True)
class NativeFile:
    machine: str
    needed: list[str]
    search_path: list[Path]
    """The folders that it names for its libraries."""

    @staticmethod
    def read(path: Path) -> "NativeFile | None":
        """Read a native program or library, or give None for anything else, such as a script."""
        with path.open("rb") as file:
            if not _is_elf(file):
                return None
            try:
                elf = ELFFile(file)  # type: ignore[no-untyped-call, unused-ignore]
                tags = [tag for _, tag in _tags(elf)]
                is_cut = elf["e_shoff"] > path.stat().st_size
            except (ELFError, OSError, ValueError):
                is_cut = True
        if is_cut:
            raise InputError(f"{path} is not a whole program. Let its build finish.")
        listed = (getattr(tag, key, "") for tag in tags for key in ("runpath", "rpath"))
        origin = str(path.resolve().parent)
        folders = ":".join(listed).replace("${ORIGIN}", origin).replace("$ORIGIN", origin)
        return NativeFile(
            _MACHINES.get(elf["e_machine"], "other"),
            [tag.needed for tag in tags if hasattr(tag, "needed")],
            [Path(folder) for folder in folders.split(":") if folder.startswith("/")],
        )


@cache
def with_libraries_beside(program: Path) -> list[Path]:
    """A program of an installed build, which never changes, and the libraries that came with it."""
    files = [program]
    for path in files:
        native = NativeFile.read(path)
        beside = (program.parent / Path(name).name for name in (native.needed if native else ()))
        files += [each for each in beside if each.is_file() and each not in files]
    return files


def let_environment_choose_libraries(path: Path) -> None:
    """Turn a DT_RPATH into a DT_RUNPATH, which comes after LD_LIBRARY_PATH and not before it.

    A copy of a program would otherwise load whatever its build folder holds by now.
    """
    with path.open("r+b") as file:
        tags = list(_tags(ELFFile(file))) if _is_elf(file) else []  # type: ignore[no-untyped-call, unused-ignore]
        for offset in (offset for offset, tag in tags if hasattr(tag, "rpath")):
            file.seek(offset)
            file.write(bytes([_DT_RUNPATH]))  # The low byte, on all of our machines.


def _is_elf(file: IO[bytes]) -> bool:
    return file.read(4) == b"\x7fELF"


def _tags(elf: Any) -> Iterator[tuple[int, Any]]:
    """The entries of the dynamic segment, each with its place in the file."""
    for segment in elf.iter_segments("PT_DYNAMIC"):
        for index, tag in enumerate(segment.iter_tags()):
            yield segment["p_offset"] + index * elf.structs.Elf_Dyn.sizeof(), tag
