"""What a compiled module says of itself: its functions, and the devices that it runs on."""

import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from ireefleet_jobs.devices.inventory import CodeTarget
from ireefleet_jobs.iree.backends import BY_COMPILER_NAME
from ireefleet_jobs.tensors.signatures import (
    Function,
    is_internal,
    parse_arguments,
    parse_declaration,
)

_EXPORT = re.compile(r"^  \[ *\d+\] ([^(\n]+)\((.*)\) -> \((.*)\)\n((?: {8}.*\n)*)", re.MULTILINE)
_DEVICE_TARGET = b'#hal.device.target<"'

EMPTY_PROGRAM = "func.func @f() { return }"
"""Compiled as far as `preprocessing`, it shows what the compiler makes of a target's flags."""


def functions_in(dump: str, declared: Sequence[Function] = ()) -> tuple[Function, ...]:
    """Read functions from `iree-dump-module`'s text. `declared` serves where that has no types."""
    known = {function.name: function for function in declared}
    functions = []
    exports = dump.partition("Exported Functions:\n")[2].partition("\n\n")[0] + "\n"
    for name, inputs, outputs, attributes in _EXPORT.findall(exports):
        if is_internal(name):
            continue
        recorded = re.search(r"iree\.abi\.declaration: (.*)", attributes)
        function = (
            (recorded and parse_declaration(name, recorded[1]))
            or known.get(name)
            or Function(name=name, inputs=parse_arguments(inputs), outputs=parse_arguments(outputs))
        )
        assertions = known[name].assertions if name in known else 0
        functions.append(function.replace(assertions=assertions) if assertions else function)
    return tuple(functions)


def code_in_module(path: Path) -> tuple[CodeTarget, ...]:
    """A module quotes its targets in the message that it gives on a device that does not fit."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        start = data.find(_DEVICE_TARGET)
        text = data[start : start + 65536].partition(b"\0")[0] if start >= 0 else b""
    return tuple(code_in(text.decode(errors="replace")))


def code_in(text: str) -> Iterator[CodeTarget]:
    """The executable targets that a piece of MLIR mentions."""
    for target in text.split('#hal.executable.target<"')[1:]:
        if backend := BY_COMPILER_NAME.get(target.partition('"')[0]):
            facts = dict(reversed(re.findall(r'(\w+) = "([^"]*)"', target)))
            features = facts.get("cpu_features") or facts.get("features", "")
            switches = {each[1:]: each[:1] for each in features.split(",")}
            yield CodeTarget(
                kind=backend.kind,
                arch=facts.get("cpu") or facts.get("arch", ""),
                machine=facts.get("target_triple", "").partition("-")[0],
                features=tuple(sorted(name for name, sign in switches.items() if sign == "+")),
            )
