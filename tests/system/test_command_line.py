import json
import re
import sys

import pytest
from support import CASES, adds


def test_a_model_runs_and_can_be_looked_at_afterwards(cli, tmp_path):
    (tmp_path / "[red]net.mlir").write_text(adds(1.0))
    case = ("--input", "2xf32=1 2", "--expect", "2xf32=2 4")
    ran = cli("run", "[red]net.mlir", *case, "--json", "out/r.json", "--out", "out")
    assert ran.returncode == 1
    assert re.search(r"\[red\]net +main +cpu +mismatch", ran.stdout)
    assert "the worst is at [1]: got 3, expected 4" in ran.stdout
    assert "\x1b" not in ran.stdout + ran.stderr
    assert (tmp_path / "out/[red]net.cpu.vmfb").is_file()

    report = json.loads((tmp_path / "out/r.json").read_text())
    (result,) = report["results"]
    assert (report["format"], report["state"], result["as_expected"]) == (1, "failed", False)
    assert cli.json("show", report["job"]) == report
    assert [job["id"] for job in cli.json("jobs")] == [report["job"]]
    assert "$ iree-compile '[red]net.mlir'" in cli("logs", result["id"]).stdout
    assert "main(2xf32) -> (2xf32)" in cli("inspect", result["artifact"]).stdout


def test_compile_only_gives_one_result_and_one_file_for_each_target(cli, tmp_path):
    targets = ("--target", "cuda:sm_80", "--target", "cpu:aarch64")
    report = cli.json("run", CASES / "ledger.mlir", *targets, "--compile-only", "--out", "out")
    assert [(r["case"], r["outcome"]) for r in report["results"]] == [(None, "compiled")] * 2
    names = sorted(path.name for path in (tmp_path / "out").iterdir())
    assert names == ["ledger.cpu-aarch64.vmfb", "ledger.cuda-sm_80.vmfb"]


def test_inspect_lists_a_models_functions(cli):
    listed = cli("inspect", CASES / "ledger.mlir")
    assert listed.stdout.splitlines() == ["deposit(i32) -> (i32)", "read() -> (i32)"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "job.toml"], "job.toml:2: program[0].sorce: unknown key 'sorce'. Did you mean"),
        (["run", "nothing.mlir"], "'nothing.mlir' does not exist"),
        (["run", CASES / "spin.mlir", "--target", "cdua"], "--target: unknown device 'cdua'"),
        (["run", CASES / "spin.mlir", "--input", "i32=x"], "--input: 'x' is not an integer"),
        (["run", "latin"], r"\udce4.mlir' is not UTF-8. Rename it"),
        (["run", CASES / "spin.mlir", "--name", "\udce4"], "is not UTF-8"),
        (["show", "abc"], "'abc' is not a job"),
        (["jobs", "--db", "nonsense"], "The database URL must look like"),
    ],
)
def test_a_wrong_request_gets_one_message_and_submits_nothing(cli, tmp_path, arguments, message):
    (tmp_path / "job.toml").write_text('[[program]]\nsorce = "a.mlir"\n')
    (tmp_path / "latin").mkdir()
    (tmp_path / "latin/\udce4.mlir").write_text(adds(1.0))
    refused = cli(*arguments)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert message in refused.stderr
    assert cli.json("jobs") == []


@pytest.mark.parametrize("command", ["--help", "jobs"])
def test_quick_commands_import_neither_ray_nor_a_framework(cli, command):
    traced = cli("-X", "importtime", "-m", "ireefleet", command, program=sys.executable)
    imported = set(re.findall(r"\| +(\w+)", traced.stderr))
    assert "typer" in imported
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
