import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

PRINT = """from ireefleet_workers.base.software import installed_frontends, own_build
print(own_build(), installed_frontends()["mlir"], sep="\\n")"""


@pytest.mark.parametrize(
    ("edited", "is_an_importer"),
    [
        ("ireefleet_jobs/tensors/comparison.py", False),
        ("ireefleet_workers/runner/execute.py", False),
        ("ireefleet_workers/frontends/tensorflow/lowering.py", True),
    ],
)
def test_an_edit_of_our_code_changes_the_fingerprints_in_keys(tmp_path, edited, is_an_importer):
    def fingerprints():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", PRINT]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    for package in ("jobs/ireefleet_jobs", "workers/ireefleet_workers"):
        shutil.copytree(ROOT / package, tmp_path / package.partition("/")[2])
    build, importer = fingerprints()
    with (tmp_path / edited).open("a") as file:
        file.write("# A fix.\n")
    new_build, new_importer = fingerprints()
    assert new_build != build
    assert (new_importer != importer) == is_an_importer
