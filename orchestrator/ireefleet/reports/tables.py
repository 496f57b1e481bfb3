"""Tables: whole in a pipe, and in a terminal fitted to its width with nothing cut off."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from rich.table import Table
from rich.text import Text

from ireefleet.base.terminal import fitted
from ireefleet_jobs.base.text import printable

_GAP = 2
_ROOM_TO_WRAP = 30


@dataclass(frozen=True)
class TextTable:
    headings: Sequence[str]
    rows: Sequence[Sequence[Text]]
    below: Collection[str]
    """The columns that go under their rows where the terminal is too narrow for all."""
    optional: Sequence[str]
    """Those that it then leaves out, in this order, for as long as it is still too narrow."""

    def whole(self) -> Table:
        made, used = Table(box=None, pad_edge=False, header_style="bold"), self._used()
        for index in used:
            made.add_column(self.headings[index], overflow="fold")
        for row in self.rows:
            made.add_row(*(row[index] for index in used))
        return made

    def lines(self, width: int) -> Iterator[Text]:
        """A cell that overflows its column pushes the rest of its row to the next line."""
        widths, below = self._layout(width)
        starts = dict(
            zip(widths, accumulate((w + _GAP for w in widths.values()), initial=0), strict=False)
        )
        for row in ([Text(heading, "bold") for heading in self.headings], *self.rows):
            yield from _row_lines([(start, row[index]) for index, start in starts.items()], width)
            for index in below:
                if row[index].plain not in ("", self.headings[index]):
                    note = f"  {self.headings[index].lower()}: {row[index].plain}"
                    yield Text(fitted(note, width), row[index].style)

    def _used(self) -> list[int]:
        """Those that are empty throughout are left out."""
        return [i for i in range(len(self.headings)) if any(row[i].plain for row in self.rows)]

    def _layout(self, width: int) -> tuple[dict[int, int], list[int]]:
        """The width of each column of the grid, and the columns that go below it."""
        least = {index: len(self.headings[index]) for index in self._used()}
        widths = {i: max(n, *(row[i].cell_len for row in self.rows)) for i, n in least.items()}
        below: list[int] = []

        def excess(of: dict[int, int]) -> int:
            return sum(of[index] + _GAP for index in widths) - _GAP - width

        for heading in (*self.below, *self.optional):
            if excess(widths) > 0 and (index := self.headings.index(heading)) in widths:
                del widths[index]
                below += [index] * (heading in self.below)
        while excess(least) > 0:
            below.append(widths.popitem()[0])

        widths = {index: min(each, width) for index, each in widths.items()}
        while excess(widths) > 0:
            widths[max(widths, key=lambda i: (widths[i] > least[i], widths[i]))] -= 1
        return widths, sorted(below)


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    below: Collection[str] = (),
    optional: Sequence[str] = (),
) -> TextTable:
    cells = [[c if isinstance(c, Text) else Text(printable(c)) for c in row] for row in rows]
    return TextTable(headings, cells, below, optional)


def _row_lines(cells: Sequence[tuple[int, Text]], width: int) -> Iterator[Text]:
    line = Text()
    for column, cell in cells:
        if not cell.plain:
            continue
        start = column
        if start + cell.cell_len > width and (
            width - start < _ROOM_TO_WRAP or " " not in cell.plain
        ):
            start = min(start, max(_GAP, width - cell.cell_len))
        for part in fitted(cell.plain, width - start).split("\n"):
            if line.plain and (line.cell_len + _GAP > start or start != column):
                yield line
                line = Text()
            line.append(" " * (start - line.cell_len)).append(part, cell.style)
    yield line
