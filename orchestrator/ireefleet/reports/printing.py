"""Print what was rendered for people, to a terminal or a pipe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from rich.console import Console
from rich.text import Text

from ireefleet.base.terminal import fitted, width_of
from ireefleet.reports.tables import TextTable


@dataclass(frozen=True)
class ByStream:
    """Something that a terminal shows more briefly than a pipe gets it."""

    in_a_terminal: Callable[[], "Rendered"]
    in_a_pipe: Callable[[], "Rendered"]


Rendered = Iterable[Text | TextTable | ByStream]


def in_a_terminal(*parts: Text) -> Rendered:
    return [ByStream(lambda: parts, tuple)]


def print_all(rendered: Rendered, stream: TextIO) -> None:
    width = width_of(stream)
    console = Console(file=stream, highlight=False, width=width or 10_000)
    with console.capture() as captured:
        for part in _parts(rendered, width):
            if isinstance(part, TextTable):
                console.print(part.whole())
            else:
                console.print(part, soft_wrap=True)
    stream.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _parts(rendered: Rendered, width: int | None) -> Iterator[Text | TextTable]:
    for part in rendered:
        if isinstance(part, ByStream):
            yield from _parts(part.in_a_terminal() if width else part.in_a_pipe(), width)
        elif not width:
            yield part
        elif isinstance(part, TextTable):
            yield from part.lines(width)
        else:
            for line in part.split(allow_blank=True):
                text = fitted(line.plain, width)
                yield line if text == line.plain else Text(text, part.style)
