"""Help and tables fit a terminal, and users' text cannot steer one."""

import io
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from ireefleet import cli
from ireefleet.reports.printing import Line, TextTable, print_all

COMMANDS = {path: row for each in cli.COMMANDS.values() for path, row in each.items()}


def help_of(capsys, monkeypatch, path):
    monkeypatch.setenv("COLUMNS", "80")
    assert cli.call([*path.split(), "--help"]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("path", COMMANDS)
def test_each_command_has_a_help_with_an_example_that_fits(capsys, monkeypatch, path):
    shown = help_of(capsys, monkeypatch, path)
    assert f"ireefleet {COMMANDS[path][1]}" in shown
    assert max(map(cell_len, shown.splitlines())) <= 80


def test_the_first_help_lists_every_command_by_its_task(capsys, monkeypatch):
    shown = help_of(capsys, monkeypatch, "")
    assert sorted(cli.COMMANDS, key=shown.index) == list(cli.COMMANDS)
    for path in COMMANDS:
        assert re.search(rf"^\W*{path.split()[0]} +[A-Z]", shown, re.MULTILINE), path


@pytest.mark.parametrize("words", ["run", "run a.mlir --benchmak", "jobs --limit x", "rnu a.mlir"])
def test_a_wrong_command_line_is_refused_with_the_next_step(capsys, words):
    assert cli.call(words.split()) == 2
    assert "--help" in capsys.readouterr().err


_CELLS = st.text("ab 模", max_size=120).map(str.strip)


@given(
    st.lists(st.lists(_CELLS, min_size=5, max_size=5), min_size=1, max_size=3), st.integers(40, 130)
)
def test_a_table_fits_any_width_and_loses_nothing(rows, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(TextTable(["ONE", "TWO", "THREE", "FOUR", "FIVE"], rows).laid_out(width))
    shown = console.file.getvalue()
    assert max(map(cell_len, shown.splitlines()), default=0) <= width
    assert Counter(re.findall("[ab模]", shown)) == Counter(re.findall("[ab模]", str(rows)))


def test_control_characters_and_markup_are_printed_as_text():
    stream = io.StringIO()
    print_all([Line("\x1b[2J[red]"), TextTable(["NAME"], [["\x07[bold]"]])], stream)
    assert stream.getvalue().split() == ["\\x1b[2J[red]", "NAME", "\\x07[bold]"]
