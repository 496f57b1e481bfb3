"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ireefleet_jobs.base.text import printable, shorten

MOST_ROWS = 100


def table(
    title: str, headings: Sequence[str], rows: Sequence[Iterable[str]], most: int = MOST_ROWS
) -> Iterator[str]:
    if rows and title:
        yield f"### {title}"
    if rows:
        lines = [headings, ["---"] * len(headings), *(map(plain, row) for row in rows[:most])]
        yield "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    if len(rows) > most:
        yield f"And {len(rows) - most:,} more."


def plain(text: str) -> str:
    """As entities, which no dialect reads as markup, a mention or the end of a cell."""
    line = " ".join(printable(shorten(text, 300)).split())
    marks = r"[\\`*\[\]<>|&~$!#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(marks, lambda mark: f"&#{ord(mark[0])};", line)
