"""Lists of `iree-compile` flags: reading them, layering them, and the files that they name."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence

from ireefleet_jobs.base.text import is_one_line

MAX_FLAGS = 1000
COMPILE_ONE_DISPATCH = "--compile-mode=hal-executable"

_TAKES_A_LIST = re.compile(
    r"--iree-(parameter-import|opt-import-parameter(s|-keys)|plugin|link-bitcode"
    r"|hal-target-(device|backends)|hal-local-(target|host)-device-backends"
    r"|hal-substitute-executable-(source|configuration|object)|hal-executable-object-search-path)"
)
"""Each time that it is given adds a value."""
_READS_A_FILE = re.compile(
    r"--iree-(.*-(spec-path|spec-filename|dialect-library|ops-file-name|from|search-path|bc-dir)"
    r"|parameter-import|opt-import-parameters|link-bitcode)"
)
_RUNS_A_PROGRAM = re.compile(
    r"--(load|iree-load-plugin|iree-hal-preprocess-executables-with|iree-cuda-use-ptxas-from"
    r"|iree-llvmcpu-.*-linker-path)"
)
_SET_BY_THE_FLEET = ("--o", "--compile-to", "--output-format", "--compile-mode")
_AFTER_THE_INPUT_PHASE = re.compile(
    r"--iree-((hal|llvmcpu|vulkan|spirv|cuda|rocm|metal|llvmgpu|codegen|dispatch-creation|stream)-.*"
    r"|opt-level|opt-data-tiling|execution-model)"
)
_CONVERSION = re.compile(r"--iree-input-(?:de|pro)mote-(\w+)-to-(\w+)")


def name_of(flag: str) -> str:
    return "--" + flag.partition("=")[0].lstrip("-")


def value_of(flags: Sequence[str], name: str) -> str | None:
    """The value of the last flag of that name: empty for a bare switch, None if absent."""
    return next((f.partition("=")[2] for f in reversed(flags) if name_of(f) == name), None)


def split_flags(words: Iterable[str]) -> list[str]:
    """One `--name[=value]` per item, from items that may hold several flags or half of one."""
    flags: list[str] = []
    for word in words:
        several = re.match(r"\s*-\S+(\s+\S+)*\s+--\w|\s*-[^\s=]+\s+\S", word)
        for part in shlex.split(word) if several else filter(None, [word.strip()]):
            if re.match(r"--?[a-zA-Z]|@", part):
                flags.append(part)
            elif flags and "=" not in flags[-1]:
                flags[-1] += f"={part}"
            else:
                raise ValueError(f"'{part}' is not a compiler flag. Write it like --name=value.")
            if len(flags) > MAX_FLAGS:
                raise ValueError(f"there are over {MAX_FLAGS:,} flags. Remove some.")
    return flags


def layer(*layers: Sequence[str], as_given: bool = False) -> tuple[str, ...]:
    """The flags in order, where a later one replaces an earlier one of its name.

    For a flag that takes a list, and for all with `as_given`, that holds only between the layers,
    and each keeps its own repeats.
    """
    flags: list[str] = []
    for later in layers:
        last = {name_of(flag): index for index, flag in enumerate(later)}
        flags = [flag for flag in flags if name_of(flag) not in last]
        for index, flag in enumerate(later):
            name = name_of(flag)
            if as_given or _TAKES_A_LIST.fullmatch(name) or index == last[name]:
                flags.append(flag)
    return tuple(flags)


def with_file(flag: str, change: Callable[[str], str]) -> str:
    """The flag with `change` applied to the path of the file that it reads, if it reads one."""
    name, _, value = flag.partition("=")
    if not value or _RUNS_A_PROGRAM.fullmatch(name) or not _READS_A_FILE.fullmatch(name_of(flag)):
        return flag
    parts = re.fullmatch(r"(\w+=)?(.*?)(@\w+)?", value)  # A scope before, an entry point after.
    assert parts
    return f"{name}={parts[1] or ''}{change(parts[2])}{parts[3] or ''}"


def check_flag(flag: str) -> None:
    """Refuse a flag whose effect the cache key could not cover."""
    name, value = name_of(flag), flag.partition("=")[2]
    if not is_one_line(flag):
        raise ValueError(f"{flag!r} has control characters. Remove them.")
    if name in _SET_BY_THE_FLEET:
        raise ValueError(f"{flag} is set by the fleet. Remove it; --out DIR writes the modules.")
    if flag.startswith("@") or _RUNS_A_PROGRAM.fullmatch(name):
        raise ValueError(
            f"{flag} makes the compiler use a file of the node, which the cache could not track. "
            "Remove it."
        )
    if re.search(r"(^|[=,])(/|~/|\.\./)", value):
        raise ValueError(
            f"{flag} names a path outside the compiler's scratch folder, on whichever node "
            "compiles. List the file under `files` and name it by a relative path."
        )


def input_phase_flags(flags: Sequence[str]) -> tuple[str, ...] | None:
    """Those that the compiler's input phase reads; None if that is not sure of every flag."""
    early = tuple(flag for flag in flags if not _AFTER_THE_INPUT_PHASE.fullmatch(name_of(flag)))
    return early if all(flag.startswith("--iree-input-") for flag in early) else None


def type_conversions(flags: Sequence[str]) -> dict[str, str]:
    """The element types that the compiler will replace, such as `{"f64": "f32"}`."""
    conversions = {"f64": "f32"}  # IREE's default.
    for flag in flags:
        if match := _CONVERSION.fullmatch(name_of(flag)):
            if flag.partition("=")[2].lower() in ("false", "0"):
                conversions.pop(match[1], None)
            else:
                conversions[match[1]] = match[2]
    return conversions
