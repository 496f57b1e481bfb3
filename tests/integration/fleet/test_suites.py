import json
import os
import shutil
import subprocess
import sys
import zipfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from support import CASES, EXAMPLES, adds, job_of, only

from ireefleet import RequestError, Target
from ireefleet.submission.expectations import update_lists
from ireefleet_workers.base.software import installed_toolchain

pytestmark = pytest.mark.slow


FLAGS = "run_module_io_flags.txt"


@pytest.fixture
def suite(tmp_path):
    return Path(shutil.copytree(EXAMPLES / "suite", tmp_path / f"suite-{tmp_path.name}"))


@pytest.fixture
def run_suite(fleet, suite):
    def run_suite(*configs, source=suite, **options):
        paths = [suite / f"{name}.json" for name in configs or ["cpu"]]
        return fleet.submit(source, configs=paths, **options).wait(timeout=300)

    return run_suite


def outcomes(report, target="cpu"):
    return {r.program: r.outcome for r in report.results if r.target == target}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def repeat(fleet, result, folder):
    fleet.reproduce(result.id, folder)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run([folder / "repro.sh"], env={"PATH": path}, capture_output=True, text=True)


def test_configs_make_a_matrix_whose_modules_are_those_of_their_flags_alone(
    fleet, run_suite, suite
):
    report = run_suite("cpu", "vmvx")
    assert report.exit_status == 0
    both = {"add": "passed", "divide": "passed"}
    assert outcomes(report) == both | {"undefined_value": "error", "wrong_answer": "mismatch"}
    assert outcomes(report, "vmvx") == both | {
        "undefined_value": "skipped",
        "wrong_answer": "compiled",
    }
    assert "lower" in report.steps
    flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"]
    command = [installed_toolchain().compiler, "model.mlir", *flags]
    stock = subprocess.run(command, cwd=suite / "add", capture_output=True, check=True).stdout
    assert fleet.read(report.results[1].artifact) == stock


def test_a_config_for_vulkan_runs_there(run_suite, suite, vulkan):
    keys = {
        "iree_compile_flags": "--iree-hal-target-device=vulkan",
        "iree_run_module_flags": "--device=vulkan",
    }
    (suite / "gpu.json").write_text(json.dumps(keys))
    result = only(run_suite("gpu", select="add"))
    assert (result.outcome, result.device_id.split("/")[1]) == ("passed", "vulkan")


def test_entries_match_the_end_of_the_path_by_whole_names(run_suite, suite):
    edit(suite / "cpu.json", '"wrong_answer"', f'"{suite.name}/wrong_answer", "ide"')
    assert run_suite(select="wrong or (div and not add)").exit_status == 0
    assert only(run_suite(source=suite / "wrong_answer")).as_expected
    with pytest.raises(RequestError, match="No case matches"):
        run_suite(select="nothing")


def test_tolerances_are_those_of_the_stock_tool_and_follow_its_flags(run_suite, suite):
    edit(suite / "add" / FLAGS, "2 4 6 8", "2.0003 4 6 8")
    assert "atol 0.0001" in only(run_suite(select="add")).message
    edit(suite / "cpu.json", '"--device=local-sync"', '"--expected_f32_threshold=0.001"')
    assert only(run_suite(select="add")).outcome == "passed"
    edit(suite / "add" / FLAGS, "--expected_o", "--equality_mode=exact\n--expected_o")
    assert only(run_suite(select="add")).outcome == "mismatch"
    edit(suite / "add" / FLAGS, "4xf32=2.0003 4 6 8", '"(ignored)"')
    assert only(run_suite(select="add")).outcome == "ran"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "--device=local-sync",
            "--trace_execution",
            "iree_run_module_flags: the run flag --trace_execution",
        ),
        (
            "--device=local-sync",
            "--device=vulkan",
            "--device is vulkan, but the flags compile for cpu",
        ),
        ("expected_run_failures", "expected_run_failure", "Did you mean 'expected_run_failures'"),
        ("target-cpu=", "target-cpuu=", r"iree_compile_flags\[2\].*The nearest is"),
        ('"cpu",', '"cpu"', "not valid JSON5 near line 3"),
    ],
)
def test_a_wrong_config_is_refused_by_name(run_suite, suite, old, new, message):
    edit(suite / "cpu.json", old, new)
    with pytest.raises(RequestError, match=f"cpu.json: .*{message}"):
        run_suite()


def test_a_malformed_case_is_one_error(run_suite, suite):
    breakages = {
        "lost.bin": lambda case: edit(case / FLAGS, "4xf32=2 4 6 8", "4xf32=@lost.bin"),
        "has 3 bytes": lambda case: (
            (case / "short.bin").write_bytes(b"abc"),
            edit(case / FLAGS, "4xf32=2 4 6 8", "4xf32=@short.bin"),
        ),
        "--output": lambda case: edit(case / FLAGS, "--expected_output", "--output"),
        "is empty": lambda case: (case / "model.mlir").write_text(""),
        "exactly one": lambda case: (case / "model.mlir").unlink(),
        FLAGS: lambda case: (case / FLAGS).rename(case / "input.bin"),
    }
    for index, breakage in enumerate(breakages.values()):
        breakage(Path(shutil.copytree(suite / "add", suite / f"broken{index}")))
    good, *broken = run_suite(select="add or broken").results
    assert good.outcome == "passed"
    for result, said in zip(broken, breakages, strict=True):
        assert (result.outcome, said in result.message) == ("error", True), result.message


def test_a_folder_or_a_pattern_of_plain_models_is_a_batch(run, tmp_path):
    for name, text in (("a/net", adds(1.0)), ("b/net", adds(1.0)), ("b/empty", "")):
        (path := tmp_path / f"{name}.mlir").parent.mkdir(exist_ok=True)
        path.write_text(text)
    assert outcomes(run(tmp_path)) == {"a/net": "ran", "b/empty": "error", "b/net": "ran"}
    assert outcomes(run(f"{tmp_path}/*/n*.mlir")) == {"a/net.mlir": "ran", "b/net.mlir": "ran"}


def test_failures_are_told_apart_from_the_run_before_and_the_lists_can_be_rewritten(
    run_suite, suite
):
    assert {result.trend for result in run_suite().results} == {None}
    edit(suite / "add" / FLAGS, "2 4 6 8", "0")
    edit(suite / "wrong_answer" / FLAGS, "15", "16")
    report = run_suite()
    assert [result.trend for result in report.results] == ["new", None, "known", "fixed"]
    assert [result.as_expected for result in report.results] == [False, True, True, False]
    assert "listed as failing at verify, but did not" in report.results[3].message

    before = (suite / "cpu.json").read_text()
    update_lists([suite], [suite / "cpu.json"], report.results)
    assert (suite / "cpu.json").read_text() == before.replace('"wrong_answer"', '"add"')
    edit(suite / "add" / FLAGS, "output=4xf32", "output=2x2xf32")
    report = run_suite()
    assert (report.exit_status, report.results[0].trend) == (0, "different")


def test_a_job_files_list_is_rewritten_by_case_and_keeps_its_comments(run, suite):
    (path := suite / "job.toml").write_text(
        """# Nightly.
[[program]]
name = "broken"
source = "undefined_value/model.mlir"

[[program]]
source = "add/model.mlir"
xfail = { cpu = "compile" }
case = [
  { name = "right", inputs = ["4xf32=1", "4xf32=1"], expect = "4xf32=2" },  # Stays.
  { name = "wrong", inputs = ["4xf32=1", "4xf32=1"], expect = "4xf32=3" },
]
"""
    )
    assert update_lists([path], [], run(path).results) == [
        f"Expected failures in {path}: 2 added, 1 removed."
    ]
    assert run(path).exit_status == 0
    assert "# Nightly." in path.read_text() and "# Stays." in path.read_text()


@pytest.mark.parametrize("option", ["--compile-only", "--import-only"])
def test_a_list_changes_only_by_what_was_tried(fleet_cli, suite, option):
    (job := suite / "job.toml").write_text(
        '[[program]]\nname = "add"\nsource = "add/model.mlir"\nxfail = { cpu = "verify" }\n'
        '[[program]]\nsource = "undefined_value/model.mlir"\nxfail = { cpu = "compile" }\n'
    )
    config = suite / "cpu.json"
    before = job.read_text(), config.read_text()
    for sources in ((suite, "--config", config), (job,)):
        ran = fleet_cli("run", *sources, option, "--update-expected")
        assert "is unchanged" in ran.stderr
    assert (job.read_text(), config.read_text()) == before


def test_a_pattern_finds_each_model_once_in_a_loop_of_links(run, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/net.mlir").write_text(adds(1.0))
    for name in ("up", "again"):
        (tmp_path / "a" / name).symlink_to(tmp_path)
    assert only(run(f"{tmp_path}/**/*.mlir")).outcome == "ran"


def test_flag_files_that_include_each_other_without_end_are_one_error(run_suite, suite):
    for level in range(7):
        (suite / f"add/{level}.txt").write_text(f"--flagfile={level + 1}.txt\n" * 50)
    (suite / "add/7.txt").write_text("# Nothing.\n" * 100)
    (suite / "add" / FLAGS).write_text("--flagfile=0.txt")
    assert "over 100,000 lines" in only(run_suite(select="add")).message


def test_a_reproducer_fails_or_passes_under_the_stock_tools_as_its_result_did(
    fleet, run_suite, tmp_path
):
    passed, _, refused, wrong = run_suite().results
    assert repeat(fleet, passed, tmp_path / "a").returncode == 0
    assert "use of undeclared SSA value" in repeat(fleet, refused, tmp_path / "b").stderr
    assert (
        "index 3 (16) does not match the expected (15)"
        in repeat(fleet, wrong, tmp_path / "c").stdout
    )
    fleet.reproduce(wrong.id, tmp_path / "c.zip")
    assert "source/model.mlir" in zipfile.ZipFile(tmp_path / "c.zip").namelist()
    with pytest.raises(RequestError, match="not empty"):
        fleet.reproduce(wrong.id, tmp_path / "c")


def test_a_reproducer_keeps_our_tolerance_and_the_state_between_calls(fleet, run, tmp_path):
    tiny = {"inputs": np.float32([1e-7, 2e-7]), "expect": np.float32([1e-7, 4e-7])}
    assert repeat(fleet, only(run(job_of(adds(0.0), tiny))), tmp_path / "tiny").returncode == 1
    calls = [
        {"function": "deposit", "inputs": "i32=5", "expect": f"i32={sum}"} for sum in (5, 10, 16)
    ]
    printed = repeat(
        fleet, only(run(job_of(CASES / "ledger.mlir", {"calls": calls}))), tmp_path / "calls"
    )
    assert [line.split()[0] for line in printed.stdout.splitlines()] == ["[SUCCESS]"] * 2 + [
        "[FAILED]"
    ]


def test_a_compiler_crash_comes_with_mlirs_own_reproducer(fleet, run, tmp_path):
    result = only(run(CASES / "parallel_fill.mlir"))
    assert "Stack dump" in repeat(fleet, result, tmp_path / "crash").stderr
    assert "mlir_reproducer" in (tmp_path / "crash/crash/reproducer.mlir").read_text()


def test_the_command_line_runs_a_suite_and_writes_every_report(fleet_cli, suite, tmp_path):
    edit(suite / "cpu.json", '"wrong_answer"', "")
    files = [f"--{name}=out/r.{name}" for name in ("junit", "markdown", "csv", "html")]
    ran = fleet_cli(
        "run",
        suite,
        "--config",
        suite / "cpu.json",
        "-k",
        "not div",
        "--update-expected",
        "--no-cache",
        *files,
    )
    assert (ran.returncode, "1 added, 0 removed" in ran.stderr) == (1, True)
    assert all("wrong_answer" in path.read_text() for path in (tmp_path / "out").iterdir())
    assert (tmp_path / fleet_cli("repro", suite.name).stdout.strip() / "repro.sh").is_file()
    events = json.loads(fleet_cli("trace", suite.name, "-o", "-").stdout)["traceEvents"]
    assert sum(event.get("cat") == "compile" for event in events) == 3
    spans = sorted((e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(spans))


def test_a_cases_file_named_with_a_config_runs_as_that_case(run_suite, suite):
    assert outcomes(run_suite(source=f"{suite}/w*/*"))["wrong_answer"] == "mismatch"


def test_a_run_that_leaves_a_case_out_or_only_compiles_it_fixes_nothing(fleet, tmp_path):
    cases = [
        {"name": name, "inputs": "2xf32=1", "expect": f"2xf32={sum}"}
        for name, sum in (("bad", 0), ("good", 2))
    ]
    spec = job_of(adds(1.0), *cases, name=tmp_path.name, target={"name": "t"})
    compiling = spec.replace(target=[spec.target[0].replace(run=False)])
    runs = [(spec, None), (spec, "good"), (compiling, None), (spec, "bad")]
    trends = [fleet.submit(each, select=select).wait().results[0].trend for each, select in runs]
    assert trends == [None, None, None, "known"]


def test_an_update_keeps_listed_what_still_fails_and_names_no_foreign_target(
    fleet, run_suite, suite
):
    shutil.copytree(suite / "add", suite / "other\u3000folder/wrong_answer")
    update_lists([suite], [suite / "cpu.json"], run_suite().results)
    assert run_suite().exit_status == 0

    (path := suite / "job.toml").write_text(
        text := '[[program]]\nsource = "undefined_value/model.mlir"\n'
    )
    report = fleet.submit(
        path, adjust=lambda spec: spec.replace(target=[Target(device="vmvx")])
    ).wait()
    assert "no way to list 1 unexpected result" in update_lists([path], [], report.results)[0]
    assert path.read_text() == text
