"""Help and tables fit a terminal."""

import re

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from typer.main import get_command
from typer.testing import CliRunner

from ireefleet.cli import app
from ireefleet.cli.help import EXAMPLES, TASKS
from ireefleet.reports.tables import table


def test_each_command_has_its_task_and_a_help_with_an_example_that_fits():
    root = get_command(app)
    assert sorted(name for names in TASKS.values() for name in names) == sorted(root.commands)
    for path in EXAMPLES:
        shown = CliRunner().invoke(app, [*path.split(), "--help"], terminal_width=78).output
        assert f"ireefleet {EXAMPLES[path][0]}" in shown
        assert max(map(cell_len, shown.splitlines())) <= 80, path


_CELLS = st.text("ab 模", max_size=120).map(str.strip)


@given(
    st.lists(st.lists(_CELLS, min_size=5, max_size=5), min_size=1, max_size=3), st.integers(40, 130)
)
def test_a_table_fits_any_width_and_loses_nothing(rows, width):
    made = table(["ONE", "TWO", "THREE", "FOUR", "FIVE"], rows)
    lines = [line for text in made.lines(width) for line in text.plain.split("\n")]
    assert max(map(cell_len, lines)) <= width
    assert re.findall("[ab模]", "".join(lines)) == re.findall("[ab模]", str(rows))
