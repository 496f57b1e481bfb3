import json
import shutil
import signal
from pathlib import Path

import pytest
from services import Server
from support import CASES, adds, eventually, job_of, only

from ireefleet import RequestError

BURIED = CASES / "explain"


def test_the_command_writes_json_and_folders_and_never_replaces_one(cli, tmp_path):
    first = cli("run", BURIED / "no_compile.onnx", "--explain", "--json", "-")
    assert (first.returncode, json.loads(first.stdout)["state"]) == (1, "failed")
    assert "Culprit: MaxPool MaxPool_51" in first.stderr
    done = cli("explain", "no_compile", "--json", "found.json")
    (found,) = json.loads((tmp_path / "found.json").read_text())["explanations"]
    assert (done.returncode, found["folder"]) == (0, "explained/no_compile.cpu-2")
    assert {"result", "program", "case", "target", "kind", "compiles", "confirmed"} < found.keys()
    assert found["culprits"][0].keys() == {"op", "name", "location", "message"}


def test_what_did_not_fail_is_refused_in_plain_words(fleet, run):
    report = run(job_of(adds(1.0), {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}))
    for reference in (report.job, only(report).id):
        with pytest.raises(RequestError, match=r"did not fail \(passed\)"):
            fleet.explain(reference)
    with pytest.raises(RequestError, match="no result like"):
        fleet.explain(report.job, "another")
    with pytest.raises(RequestError, match="budget"):
        fleet.explain(report.job, budget="soon")


def test_one_result_stands_for_each_cause_and_like_culprits_are_grouped(fleet, run, tmp_path):
    sine = """func.func @main(%x: tensor<{0}xf64>) -> tensor<{0}xf64> {{
      %0 = math.sin %x : tensor<{0}xf64>
      return %0 : tensor<{0}xf64>
    }}"""
    for size in (2, 3):
        (tmp_path / f"sine{size}.mlir").write_text(sine.format(size))
    for name in ("no_compile.onnx", "zero_pivot.onnx"):
        shutil.copy(BURIED / name, tmp_path)
    found = fleet.explain(run(tmp_path).job)
    others = {each.ops: each.others for each in found.explanations}
    assert others == {"math.sin": 1, "MaxPool": 0, "Det": 0}
    assert {group.op for group in found.groups} == others.keys()


def test_a_budget_ends_it_with_the_best_so_far(fleet, run, tmp_path):
    job = fleet.submit_explanation(run(BURIED / "crash.mlir").job, budget="10ms")
    assert job.wait().exit_status == 1
    (found,) = fleet.explanations(job.id, out=tmp_path).explanations
    assert (found.is_final, found.culprits) == (False, [])
    assert "budget" in found.notes[-1]
    assert Path(found.folder, "repro.sh").is_file()


def test_ctrl_c_cancels_it_and_keeps_what_was_found(cli, in_process_cli):
    cli("run", BURIED / "crash.mlir")
    process = cli.start("explain", "crash")
    job = process.stderr.readline().split()[-1].rstrip(".")
    eventually(lambda: "to 50" in in_process_cli("show", job).stdout, 240, pause=0.1)
    process.send_signal(signal.SIGINT)
    done = cli.finish(process)
    assert (done.returncode, in_process_cli.json("show", job)["state"]) == (130, "cancelled")
    assert "From 100 operations to" in done.stdout


@pytest.mark.long
def test_it_survives_the_death_of_its_server(tmp_path):
    with Server(tmp_path / "home") as server:
        fleet = server.fleet()
        job = fleet.submit_explanation(fleet.submit(BURIED / "crash.mlir").wait().job)
        eventually(lambda: fleet.explanations(job.id).explanations[0].confirmed, pause=0.2)
        server.crash()
        server.start()
        report = job.wait()
        (found,) = fleet.explanations(job.id, out=tmp_path).explanations
    assert (report.exit_status, found.ops_after) == (0, 1)
    assert report.steps["compile"].ran == found.compiles
    assert Path(found.folder, "issue.md").is_file()
