"""Print lines and tables for people, to a terminal or a pipe.

This is where users' text is made safe for a terminal, so that no renderer has to think of it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ireefleet.base.terminal import fitted, width_of
from ireefleet_jobs.base.text import printable

_GAP = 2


class Line(NamedTuple):
    text: str = ""
    style: str = ""

    def escaped(self) -> Text:
        return Text(printable(self.text), self.style)


class TextTable:
    """A table that leaves out its empty columns, and in a terminal wraps and cuts off nothing."""

    def __init__(
        self,
        headings: Sequence[str],
        rows: Iterable[Sequence[str | Line]],
        *,
        optional: Sequence[str] = (),
        notes: Sequence[str] = (),
    ) -> None:
        """Where a terminal is too narrow, the columns of `notes` are first put under the widest
        of the others. Then those of `optional` are left out, one after the other."""
        cells = [[Line(each) if isinstance(each, str) else each for each in row] for row in rows]
        self._columns = {
            heading: [row[index].escaped() for row in cells]
            for index, heading in enumerate(headings)
            if any(row[index].text for row in cells)
        }
        self._optional = optional
        self._notes = notes

    def padded(self) -> Text:
        """Line up the columns for a pipe. Rich's layout would take a second for 1,500 rows."""
        columns = [[heading, *map(str, cells)] for heading, cells in self._columns.items()]
        widths = [max(map(cell_len, column)) + _GAP for column in columns]
        rows = ("".join(map(set_cell_size, row, widths)) for row in zip(*columns, strict=True))
        return Text("\n".join(rows))

    def laid_out(self, width: int) -> Table:
        columns = dict(self._columns)
        widths = {
            heading: max(len(heading), *(cell_len(each.plain) for each in cells))
            for heading, cells in columns.items()
        }
        notes = {}
        for heading in (*self._notes, *self._optional):
            if heading in columns and sum(widths[each] + _GAP for each in columns) > width + _GAP:
                notes[heading] = columns.pop(heading)
        widest = max(columns, key=widths.__getitem__, default="")
        for heading in filter(notes.__contains__, self._notes):
            columns[widest] = [
                Text.assemble(cell, (f"\n{heading.lower()}: {note}", "dim")) if note else cell
                for cell, note in zip(columns[widest], notes[heading], strict=True)
            ]
        table = Table(box=None, pad_edge=False, header_style="bold")
        for heading in columns:
            table.add_column(heading, overflow="fold")
        for row in zip(*columns.values(), strict=True):
            table.add_row(*row)
        return table


@dataclass(frozen=True)
class ByStream:
    """Something that a terminal shows more briefly than a pipe gets it."""

    in_a_terminal: Callable[[], "Rendered"]
    in_a_pipe: Callable[[], "Rendered"]


Rendered = Iterable[Line | TextTable | ByStream]


def in_a_terminal(*parts: Line) -> Rendered:
    return [ByStream(lambda: parts, tuple)]


def print_all(rendered: Rendered, stream: TextIO) -> None:
    width = width_of(stream)
    console = Console(file=stream, highlight=False, width=width or 10_000)
    with console.capture() as captured:
        _print(rendered, console, width)
    stream.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def _print(rendered: Rendered, console: Console, width: int | None) -> None:
    for part in rendered:
        if isinstance(part, ByStream):
            _print(part.in_a_terminal() if width else part.in_a_pipe(), console, width)
        elif isinstance(part, TextTable) and width:
            console.print(part.laid_out(width))
        elif isinstance(part, TextTable):
            console.print(part.padded(), soft_wrap=True)
        else:
            text = printable(part.text)
            console.print(Text(fitted(text, width) if width else text, part.style), soft_wrap=True)
