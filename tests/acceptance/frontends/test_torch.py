import json

import pytest
from support import CASES, job_of, only, repeat


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def saved(torch, tmp_path):
    def save(forward, *inputs, **options):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        module.register_buffer("total", torch.zeros(2))
        torch.export.save(torch.export.export(module, inputs, **options), tmp_path / "net.pt2")
        return tmp_path / "net.pt2"

    return save


def test_the_residual_block_of_the_examples_passes(example):
    result = only(example("torch", "residual"))
    assert (result.outcome, result.warnings) == ("passed", [])


def test_an_altered_torch_weight_is_a_mismatch(altered, export, tmp_path):
    inputs = [{"random": "1x4x8x8xf32"}]
    result = altered(export.residual(tmp_path), lambda: export.residual(tmp_path, 0.05), inputs)
    assert result.outcome == "mismatch"


def test_a_mutated_buffer_carries_over_between_calls(run, torch, saved):
    path = saved(lambda self, x: self.total.add_(x) * 2, torch.ones(2))
    call = {"inputs": ["2xf32=1 2"]}
    result = only(run(job_of(path, {"calls": [call, call, call | {"expect": ["2xf32=6 12"]}]})))
    assert (result.outcome, result.message, result.warnings) == ("passed", "", [])


def test_dictionaries_go_by_name(run, torch, saved):
    def forward(self, given):
        return {"less": given["z"] - given["a"], "both": given["z"] + given["a"]}

    path = saved(forward, {"z": torch.ones(2), "a": torch.ones(2)})
    inputs, expect = {"a": "2xf32=1", "z": "2xf32=5"}, {"both": "2xf32=6", "less": "2xf32=4"}
    results = run(job_of(path, {"inputs": inputs, "expect": expect}, {"inputs": inputs})).results
    assert [(result.outcome, result.message) for result in results] == [("passed", "")] * 2


def test_a_dynamic_batch_passes_at_two_sizes(run, torch, saved):
    path = saved(
        lambda self, x: x.tanh(), torch.ones(3, 2), dynamic_shapes=({0: torch.export.Dim("n")},)
    )
    assert [(result.outcome, result.message) for result in run(path).results] == [
        ("passed", "")
    ] * 2


def test_a_program_that_changes_its_input_is_refused(run, torch, saved):
    result = only(run(saved(lambda self, x: x.add_(1) * 2, torch.ones(2))))
    assert (result.outcome, result.step) == ("error", "import")
    assert "changes its input x in place" in result.message


def test_dropout_is_no_verdict_since_torchs_own_answer_changes(run, torch, saved):
    result = only(run(saved(lambda self, x: torch.dropout(x, 0.5, True), torch.ones(64))))
    assert result.outcome == "ran"
    assert "from run to run" in result.message


def test_f64_weights_that_iree_cannot_demote_give_the_next_step(run, torch, tmp_path):
    program = torch.export.export(torch.nn.Linear(3, 2).double(), (torch.ones(2, 3).double(),))
    torch.export.save(program, path := tmp_path / "net.pt2")
    assert "Export it with f32" in only(run(job_of(path, target={"device": "vmvx"}))).message


def test_batch_norm_is_refused_only_while_it_updates_its_statistics(run, torch, tmp_path):
    for name, tracks in (("tracking", True), ("plain", False)):
        norm = torch.nn.BatchNorm1d(2, track_running_stats=tracks)
        torch.export.save(torch.export.export(norm, (torch.ones(4, 2),)), tmp_path / f"{name}.pt2")
    tracking, plain = run(tmp_path / "tracking.pt2", tmp_path / "plain.pt2").results
    assert (tracking.outcome, tracking.step, plain.outcome) == ("error", "import", "passed")
    assert "Call model.eval()" in tracking.message


def test_default_sizes_keep_to_each_dim(run, torch, saved):
    n, m = torch.export.Dim("n", min=8, max=16), torch.export.Dim("m", max=4)
    shapes = ({0: n, 1: m, 2: 2 * n},)
    path = saved(lambda self, x: x.tanh(), torch.ones(9, 3, 18), dynamic_shapes=shapes)
    results = run(job_of(path, keep_outputs=True)).results
    assert [(r.outcome, r.message) for r in results] == [("passed", "")] * 2
    assert [r.outputs[0].type for r in results] == ["8x2x16xf32", "11x4x22xf32"]


def test_indices_that_select_the_same_tied_values_pass_here_and_in_the_reproducer(fleet, run):
    result = only(run(job_of(f"{CASES}/inputs/router.py:Router", {"inputs": "4x8xf32=random"})))
    assert (result.outcome, repeat(fleet, result).returncode) == ("passed", 0)
    assert "select the same values" in result.warnings[0]


def test_an_edit_of_a_module_on_the_path_is_seen_and_a_plain_source_is_cached(cli, tmp_path):
    (tmp_path / "libs").mkdir()
    (tmp_path / "plain.py").write_text("import torch\ndef net(x): return torch.relu(x)\n")
    (tmp_path / "net.py").write_text("import mylib, torch\ndef net(x): return x * mylib.FACTOR\n")
    case = ("--input", "2xf32=1 2", "--expect", "2xf32=1 2", "--json", "-")

    def run_with(factor):
        (tmp_path / "libs/mylib.py").write_text(f"FACTOR = {factor}")
        environment = {"PYTHONPATH": str(tmp_path / "libs")}
        done = cli("run", "plain.py:net", "net.py:net", *case, env=environment)
        return json.loads(done.stdout)

    assert [each["outcome"] for each in run_with(1)["results"]] == ["passed", "passed"]
    after = run_with(2)
    assert [each["outcome"] for each in after["results"]] == ["passed", "mismatch"]
    assert (after["steps"]["import"], after["results"][1]["trend"]) == (
        {"ran": 1, "cached": 1},
        "new",
    )
