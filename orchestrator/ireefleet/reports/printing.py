"""Print what was rendered for people, to a terminal or a pipe."""

from collections.abc import Iterable
from typing import TextIO

from rich.console import Console, RenderableType
from rich.text import Text


def print_all(renderables: Iterable[RenderableType], stream: TextIO) -> None:
    console = Console(file=stream, highlight=False, width=None if stream.isatty() else 10_000)
    with console.capture() as captured:
        for renderable in renderables:
            console.print(renderable, soft_wrap=isinstance(renderable, Text))
    stream.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())
