"""The children that every job starts load no more than they need."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["frontends.handlers", "runner.handlers"])
def test_it_does_not_load_pydantic(module):
    program = f"import sys, ireefleet_workers.{module}; print('pydantic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
