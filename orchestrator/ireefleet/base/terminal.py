"""Lines that fit a terminal. What goes to a pipe or a file is left whole."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TextIO

from ireefleet_jobs.base.text import printable

_NARROWEST = 40
_COMMAND = re.compile(r"( *)(.*?: )??((?:ireefleet|\$) [^`]*[^.`])")
"""A line that ends in a command, which must still work when it is copied."""


def width_of(stream: TextIO) -> int | None:
    """Give a terminal's width, or None if the stream is no terminal."""
    if not stream.isatty():
        return None
    stated = os.environ.get("COLUMNS", "")
    columns = int(stated) if stated.isdecimal() else 0
    with suppress(OSError):
        columns = columns or os.get_terminal_size(stream.fileno()).columns
    return max(_NARROWEST, columns or 80)


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = printable(text)
    width = width_of(stream)
    print(fitted(text, width) if width else text, file=stream, flush=True)


def fitted(text: str, width: int) -> str:
    """A line that is too long goes on below, and keeps its indent."""
    return "\n".join(part for line in text.split("\n") for part in _fit(line.expandtabs(), width))


def _fit(line: str, width: int) -> Iterator[str]:
    from rich.cells import cell_len

    if cell_len(line) <= width:
        yield line
    elif command := _COMMAND.fullmatch(line):
        indent = command[1]
        if command[2]:
            yield from _wrap(command[2].rstrip(), indent, width)
            indent += "  "
        yield from _continued(indent + command[3], width)
    else:
        text = line.lstrip(" ")
        yield from _wrap(text, line.removesuffix(text)[: width // 4], width)


def _wrap(text: str, indent: str, width: int) -> Iterator[str]:
    from rich.console import Console
    from rich.text import Text

    hanging = f"{indent}  " if indent else ""
    lines = Text(text).wrap(Console(), width - len(hanging), overflow="fold")
    for number, line in enumerate(lines):
        yield (hanging if number else indent) + line.plain.rstrip()


def _continued(command: str, width: int) -> Iterator[str]:
    """Break a command over lines with backslashes. Within a word, the next line has no indent."""
    from rich.cells import cell_len, chop_cells

    while cell_len(command) > width:
        head = chop_cells(command[: 2 * width], width - 1)[0]
        if (space := head.rfind(" ")) > len(head) - len(head.lstrip()) + 1:
            yield f"{head[:space]} \\"
            command = "  " + command[space + 1 :]
        else:
            yield f"{head}\\"
            command = command[len(head) :]
    yield command
