"""The cache never hides an edit of what a user's code reads, and an edit is never flaky."""

import os

import pytest
from support import identity, job_of, only

from ireefleet import Fleet

pytestmark = pytest.mark.slow


SAME = identity(["tensor<2xf32>"])
READERS = {
    "a module on PYTHONPATH": "import mylib; factor = mylib.FACTOR",
    "a module by a computed name": "factor = importlib.import_module('my' + 'lib').FACTOR",
    "a module on its own path": "sys.path.append(OUT + '/b'); from far import FACTOR as factor",
    "a file": "factor = float(open(OUT + '/factor').read())",
    "a relative path": "os.chdir(OUT); factor = float(open('factor').read())",
    "native code": (
        "libc, text = ctypes.CDLL(None), ctypes.create_string_buffer(9)\n"
        "libc.read(libc.open(OUT.encode() + b'/factor', 0), text, 8); factor = float(text.value)"
    ),
    "a listing": "factor = len(os.listdir(OUT + '/listed'))",
    "a file's presence": "factor = 1 + os.path.exists(OUT + '/listed/2')",
    "a link to a folder": "factor = len(os.readlink(OUT + '/latest'))",
    "another process": "factor = float(subprocess.check_output(['cat', OUT + '/factor']))",
}


def set_factor(outside, factor):
    for name in ("a/mylib.py", "b/far.py"):
        (outside / name).write_text(f"FACTOR = {factor}")
        os.utime(outside / name, (1, 1))  # As two edits within one second look to Python.
    (outside / "factor").write_text(str(factor))
    (outside / f"listed/{factor}").touch()
    (outside / "latest").unlink(missing_ok=True)
    (outside / ("v" * factor)).mkdir(exist_ok=True)
    (outside / "latest").symlink_to("v" * factor)


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    for name in ("a", "b", "listed"):
        (folder / name).mkdir()
    return folder


@pytest.fixture(scope="module")
def run_with_path(outside, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(outside / "a"))
        with Fleet(home=tmp_path_factory.mktemp("home")) as fleet:
            yield lambda job: fleet.submit(job).wait(timeout=600)


def job_with_references(folder, codes, outside=""):
    cases = []
    for index, (name, code) in enumerate(codes.items()):
        (path := folder / f"ref{index}.py").write_text(
            f"import ctypes, importlib, os, subprocess, sys\nOUT = {str(outside)!r}\n{code}\n"
            "def answer(x):\n    return x * factor\n"
        )
        cases.append({"name": name, "inputs": "2xf32=1 2", "reference": f"{path}:answer"})
    return job_of(SAME, *cases, name=folder.name)


def test_an_edit_of_anything_that_a_reference_read_is_seen(run_with_path, outside, tmp_path):
    job = job_with_references(tmp_path, READERS, outside)
    set_factor(outside, 1)
    before = run_with_path(job).results
    assert {each.case: each.outcome for each in before} == dict.fromkeys(READERS, "passed")
    set_factor(outside, 2)
    after = {each.case: (each.outcome, each.trend) for each in run_with_path(job).results}
    assert after == dict.fromkeys(READERS, ("mismatch", "new"))


def references_cached(report):
    return report.steps["reference"].cached


def test_code_that_reads_only_its_own_files_is_still_cached(run_with_path, tmp_path):
    (tmp_path / "near.py").write_text("import numpy.fft, decimal, tempfile\nFACTOR = 1")
    code = "from near import FACTOR as factor, tempfile\ntempfile.TemporaryFile().close()"
    job = job_with_references(tmp_path, {"own": code})
    reports = [run_with_path(job) for _ in range(2)]
    assert [only(each).outcome for each in reports] == ["passed", "passed"]
    assert list(map(references_cached, reports)) == [0, 1]


def test_work_that_tried_another_installed_package_is_not_cached(run_with_path, tmp_path):
    codes = {
        "loaded already": "import pydantic; factor = 1",
        "not loaded": "importlib.import_module('tomlkit'); factor = 1",
        "absent": "try: import not_installed\nexcept ImportError: factor = 1",
    }
    job = job_with_references(tmp_path, codes)
    reports = [run_with_path(job) for _ in range(2)]
    assert [each.outcome for each in reports[1].results] == ["passed"] * 3
    assert references_cached(reports[1]) == 0
