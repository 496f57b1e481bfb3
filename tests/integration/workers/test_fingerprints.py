import os
import shutil
import subprocess
import sys

from support import ROOT

PRINT = """from ireefleet_workers.base.software import installed_frontends, own_build
print(own_build(), installed_frontends(), sep="\\n")"""


def test_an_edit_of_our_code_makes_another_build_but_changes_no_fingerprint_in_a_key(tmp_path):
    def fingerprints():
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        command = [sys.executable, "-c", PRINT]
        return subprocess.check_output(command, env=environment, text=True).splitlines()

    for package in ("jobs/ireefleet_jobs", "workers/ireefleet_workers"):
        shutil.copytree(ROOT / package, tmp_path / package.partition("/")[2])
    build, frontends = fingerprints()
    with (tmp_path / "ireefleet_workers/frontends/mlir.py").open("a") as file:
        file.write("# A remark.\n")
    new_build, new_frontends = fingerprints()
    assert new_build != build
    assert new_frontends == frontends
