"""The plugin, in a run of pytest that is a user's own."""

import sys

from support import adds

TESTS = f"""
def test_right(fleet):
    fleet.verify({adds(1.0)!r}, reference=lambda x: x + 1)

def test_wrong(fleet):
    fleet.verify({adds(1.0)!r}, inputs="2xf32=1", expect="2xf32=5")
"""
UNRELATED = """
import sys

def test_little_is_loaded():
    ours = {name for name in sys.modules if name.startswith("ireefleet")}
    assert ours == {"ireefleet", "ireefleet.pytest_plugin"}
    assert not {"numpy", "pydantic", "sqlalchemy"} & sys.modules.keys()
"""
ONLY_OURS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def pytest_on(cli, source, *options):
    (cli.cwd / "test_mine.py").write_text(source)
    return cli("-m", "pytest", "-p", "ireefleet", *options, program=sys.executable, env=ONLY_OURS)


def test_each_target_gets_a_test_and_a_failure_shows_none_of_our_code(cli):
    done = pytest_on(cli, TESTS, "--fleet-target=vmvx", "--fleet-target=cpu")
    assert "2 failed, 2 passed" in done.stdout, done.stdout
    assert "FAILED test_mine.py::test_wrong[vmvx]" in done.stdout and "mismatch" in done.stdout
    assert "verifying.py" not in done.stdout and "fleet.py" not in done.stdout


def test_a_run_that_does_not_use_it_loads_nothing_for_it(cli):
    done = pytest_on(cli, UNRELATED)
    assert done.returncode == 0, done.stdout
