"""Rows of results as a notebook shows them. It runs no script of ours, and has its own styles."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from ireefleet_jobs.base.text import printable, shorten

_MOST_ROWS = 50
_LONGEST_CELL = 1000
_STYLE = "text-align: left; vertical-align: top; white-space: pre-wrap"
_NO_MATHS = "tex2jax_ignore mathjax_ignore"
"""A notebook would else take the text between two dollar signs for a formula."""


class Row(NamedTuple):
    cells: dict[str, str]
    """By their headings."""
    is_bad: bool


def as_table(heading: Sequence[str], rows: Sequence[Row]) -> str:
    shown = rows[:_MOST_ROWS]
    columns = list(dict.fromkeys(name for row in rows[:1] for name in row.cells))
    columns = [name for name in columns if any(row.cells[name] for row in shown)]
    lines = [f"<p>{_escaped(line)}</p>" for line in heading]
    lines += ["<table>", f"<tr>{''.join(_cell('th', name) for name in columns)}</tr>"]
    for row in shown:
        style = ' style="color: #d03030"' if row.is_bad else ""
        lines.append(f"<tr{style}>{''.join(_cell('td', row.cells[n]) for n in columns)}</tr>")
    lines += ["</table>", *(f"<p>{line}</p>" for line in _left_out(rows))]
    return "\n".join([f'<div class="{_NO_MATHS}">', *lines, "</div>"])


def as_text(heading: Sequence[str], rows: Sequence[Row]) -> str:
    lines = ("  ".join(filter(None, row.cells.values())) for row in rows[:_MOST_ROWS])
    return printable("\n".join([*heading, *lines, *_left_out(rows)]))


def _cell(tag: str, text: str) -> str:
    return f'<{tag} style="{_STYLE}">{_escaped(text)}</{tag}>'


def _escaped(text: str) -> str:
    return escape(printable(shorten(text, _LONGEST_CELL)))


def _left_out(rows: Sequence[Row]) -> list[str]:
    return [f"And {len(rows) - _MOST_ROWS:,} more in `results`."] if rows[_MOST_ROWS:] else []
