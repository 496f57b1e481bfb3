"""What only a process of the installed command can show."""

import re
import sys

import pytest
from support import CASES


@pytest.mark.parametrize("command", ["--help", "jobs"])
def test_quick_commands_import_neither_ray_nor_a_framework(cli, command):
    traced = cli("-X", "importtime", "-m", "ireefleet", command, program=sys.executable)
    imported = set(re.findall(r"\| +(\w+)", traced.stderr))
    assert "cyclopts" in imported
    assert imported.isdisjoint({"ray", "tensorflow", "iree", "ml_dtypes"})


def test_devices_and_doctor_describe_this_machine(cli):
    assert {"cpu", "vmvx"} <= {device["kind"] for device in cli.json("devices")}
    examined = cli("doctor", env={"VK_ICD_FILENAMES": "/nowhere", "VK_DRIVER_FILES": "/nowhere"})
    assert examined.returncode == 0
    assert re.search(r"vulkan +missing .*mesa-vulkan-drivers", examined.stdout)
    assert re.search(r"a trial job +ok", examined.stdout)


@pytest.mark.parametrize("command", [["node", "--join=127.0.0.1:1"], ["serve", "--port=0"]])
def test_a_folder_for_locks_that_is_not_there_is_refused_and_not_made(cli, tmp_path, command):
    refused = cli(*command, env={"IREEFLEET_LOCKS": "typo", "RAY_AUTH_TOKEN": "secret"})
    assert (refused.returncode, "no folder that" in refused.stderr) == (3, True)
    assert not (tmp_path / "typo").exists()


def test_without_a_server_submit_queues_and_says_what_will_run_it(cli):
    submitted = cli("submit", CASES / "double.mlir")
    job = submitted.stdout.strip()
    assert f"`ireefleet wait {job}` or `ireefleet serve` will run it" in submitted.stderr
    assert (cli("show", job).returncode, cli("wait", job).returncode) == (4, 0)
