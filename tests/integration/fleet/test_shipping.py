"""The manifest and the script that `--out` writes beside a module."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support import CASES, adds, identity, job_of, only

pytestmark = pytest.mark.slow


def call(script):
    """Run it with none of our packages in reach."""
    barred = "import sys; sys.modules.update(ireefleet=None, ireefleet_jobs=None)"
    code = f"{barred}; import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
    return subprocess.run([sys.executable, "-c", code, script], capture_output=True, text=True)


def test_the_script_passes_until_weights_or_expectations_change(fleet_cli, tmp_path):
    (tmp_path / "job.toml").write_text(f"""
        [[program]]
        source = "{CASES}/scaled.mlir"
        parameters = {{ model = "{CASES}/scale.safetensors" }}
        reference = "ref.py:scaled"
    """)
    (tmp_path / "ref.py").write_text("def scaled(x): return x * [2, 3, 4]")
    done = fleet_cli("run", "job.toml", "--out=ship")
    assert done.returncode == 0, done.stdout
    script, manifest = tmp_path / "ship/scaled.cpu.py", tmp_path / "ship/scaled.cpu.json"
    described = json.loads(manifest.read_text())
    assert (described["script"], len(described["passed"])) == (script.name, 1)
    assert described["peak_memory"] > 0 and described["load_ms"] > 0 and described["cpu_features"]
    assert call(script).returncode == 0

    with np.load(tensors := script.with_suffix(".npz")) as case:
        np.savez(tensors, **{**case, "output_0": case["output_0"] * 1.001})
    assert (call(script).returncode, call(script).stderr[:6]) == (1, "Wrong:")

    weights = tmp_path / "ship" / described["weights"][0]["file"]
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert (call(script).returncode, "is damaged" in call(script).stderr) == (1, True)


def test_the_script_passes_every_type_of_input(fleet_cli, tmp_path):
    types = ["tensor<2xi1>", "tensor<2xui8>", "tensor<2xbf16>", "tensor<f16>", "i32", "f32"]
    values = ["2xi1=1 0", "2xui8=255 3", "2xbf16=1.5 -2", "f16=3", "i32=-7", "f32=0.25"]
    (tmp_path / "all.mlir").write_text(identity(types))
    options = [f"--{side}={each}" for side in ("input", "expect") for each in values]
    assert fleet_cli("run", "all.mlir", *options, "--out=ship").returncode == 0
    done = call(tmp_path / "ship/all.cpu.py")
    assert done.returncode == 0, done.stderr


def test_the_script_calls_a_module_on_vulkan(fleet_cli, vulkan, tmp_path):
    (tmp_path / "a.mlir").write_text(adds(1.0))
    case = ("--input=2xf32=1 2", "--expect=2xf32=2 3")
    assert fleet_cli("run", "a.mlir", "--target=vulkan", *case, "--out=ship").returncode == 0
    done = call(tmp_path / "ship/a.vulkan.py")
    assert done.returncode == 0, done.stderr


def test_a_module_that_passed_nothing_gets_no_script_and_its_manifest_says_so(fleet_cli, tmp_path):
    (tmp_path / "a.mlir").write_text(adds(1.0))
    fleet_cli("run", "a.mlir", "--input=2xf32=1", "--expect=2xf32=5", "--out=ship")
    assert sorted(each.suffix for each in (tmp_path / "ship").iterdir()) == [".json", ".vmfb"]
    described = json.loads((tmp_path / "ship/a.cpu.json").read_text())
    assert (described["passed"], list(described["not_passed"].values())) == ([], ["mismatch"])


def test_weights_that_a_case_does_not_read_count_as_memory(run, tmp_path):
    rows = 8192
    table = onnx.numpy_helper.from_array(np.ones((rows, 1024), "f4"), "table")
    signature = "main (int64[2] ids) => (float[2, 1024] y)"
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} {signature} {{ y = Gather(table, ids) }}")
    model.graph.initializer.append(table)
    onnx.save(model, tmp_path / "lookup.onnx")
    result = only(run(job_of(tmp_path / "lookup.onnx", {"inputs": "2xi64=0 1"})))
    assert result.run.peak_memory == pytest.approx(rows * 4096, rel=0.1)


def test_a_failed_module_takes_the_place_of_the_earlier_ones_script_too(fleet_cli, tmp_path):
    for constant in (1.0, 2.0):
        (tmp_path / "a.mlir").write_text(adds(constant))
        fleet_cli("run", "a.mlir", "--input=2xf32=1", "--expect=2xf32=2", "--out=ship")
        assert (tmp_path / "ship/a.cpu.py").exists() == (constant == 1.0)


def test_one_far_element_that_was_accepted_excuses_no_other_in_the_script(fleet_cli, tmp_path):
    (tmp_path / "a.mlir").write_text(identity(["tensor<1000xf32>"]))
    np.save(tmp_path / "x.npy", values := np.linspace(-1, 1, 1000, dtype="f4"))
    values[0] += 1
    np.save(tmp_path / "y.npy", values)
    options = ("--input=@x.npy", "--expect=@y.npy", "--accept=cosine=0.9", "--out=ship")
    assert fleet_cli("run", "a.mlir", *options).returncode == 0
    script = tmp_path / "ship/a.cpu.py"
    assert call(script).returncode == 0
    with np.load(tensors := script.with_suffix(".npz")) as case:
        np.savez(tensors, **{**case, "input_0": case["input_0"] * 0})
    assert call(script).returncode == 1
