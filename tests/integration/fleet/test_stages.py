"""Stages on their own, and flags kept from older scripts."""

import zipfile

import pytest
from support import adds, job_of, only

from ireefleet import SpecError


def test_importing_only_gives_readable_mlir_even_from_bytecode(fleet, run, tmp_path):
    from iree.compiler import ir

    with ir.Context(), (tmp_path / "a.mlirbc").open("wb") as file:
        ir.Module.parse(adds(1.0)).operation.write_bytecode(file)
    report = run(job_of(tmp_path / "a.mlirbc", import_only=True))
    assert (only(report).outcome, list(report.steps)) == ("imported", ["import"])
    assert "arith.addf" in fleet.read(only(report).artifact).decode()


def test_kept_ir_can_be_fetched_one_by_one_or_as_a_zip(cli, fleet_home, run, tmp_path):
    program = {"name": "../up", "keep_ir": ["input", "phases"]}
    report = run(job_of(adds(1.0), program=program))
    cli("fetch", only(report).files["input/module.mlir"], "-o", "in.mlir", "--home", fleet_home)
    assert (tmp_path / "in.mlir").read_text() == adds(1.0)
    cli("fetch", report.job, "--home", fleet_home)
    names = zipfile.ZipFile(tmp_path / f"{report.job}.zip").namelist()
    assert {"report.json", "_._up.cpu.vmfb"} <= set(names)
    assert any(name.startswith("_._up.cpu.ir/phases/") and "stream" in name for name in names)


def test_a_flag_list_from_an_older_script_still_works(fleet, run):
    flags = [
        "-iree-input-type=mhlo",
        "--iree-hal-target-backends=dylib-llvm-aot",
        "--iree-llvm-target-cpu-features=host",
        "--iree-mhlo-demote-i64-to-i32=false",
        "--iree-flow-demote-i64-to-i32",
        "--iree-util-zero-fill-elided-attrs",
        "--iree-stream-resource-index-bits=64",
    ]
    case = {"inputs": ["2xi64=1 2"], "expect": ["2xi64=4 5"]}
    result = only(run(job_of(adds(3, "2xi64"), case, target={"device": "dylib", "flags": flags})))
    assert result.outcome == "passed", result.message
    for today in (
        "=stablehlo",
        "llvmcpu-target-cpu-features",
        "input-demote-i64",
        "local-sync",
        "remove it",
    ):
        assert any(today in warning for warning in result.warnings)
    assert fleet.logs(result.id)[-1].command.endswith("on local-sync")


def test_mhlo_text_is_told_to_be_imported_again(run):
    assert (
        "Import the model again"
        in only(run(job_of(adds(1.0).replace("arith.addf", "mhlo.add")))).message
    )


def test_a_stated_input_type_reaches_the_compiler(fleet, run):
    result = only(run(job_of(adds(12.5), program={"input_type": "TOSA"})))
    assert "--iree-input-type=tosa" in fleet.artifact(result.artifact).command


def test_an_unknown_flag_is_refused_once_with_the_nearest_known(fleet):
    with pytest.raises(
        SpecError, match=r"no flag --iree-opt-levl\. The nearest is --iree-opt-level"
    ):
        fleet.submit(job_of(adds(1.0), target={"flags": ["--iree-opt-levl=O2"]}))
