import subprocess
import zipfile

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from support import job_of, only

from ireefleet_workers.base.software import installed_toolchain


def affine(path, width=4, shift=0.0, opset=17, **saving):
    """`x @ weights + bias`, with a batch of any size that `x` and `bias` share."""
    weights = np.random.default_rng(0).normal(size=(width, width)).astype("f4")
    weights[0, 0] += shift
    x, bias, y = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", width])
        for n in ("x", "bias", "y")
    )
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["xw"]),
        helper.make_node("Add", ["xw", "bias"], ["y"]),
    ]
    graph = helper.make_graph(
        nodes, "my-graph", [x, bias], [y], [numpy_helper.from_array(weights, "w")]
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)
    onnx.save(model, path, **saving)
    return path


def test_an_old_opset_is_upgraded_and_dynamic_sizes_are_tried_twice(run, tmp_path):
    results = run(job_of(affine(tmp_path / "old.onnx", opset=11), keep_outputs=True)).results
    assert [(r.outcome, r.outputs[0].type) for r in results] == [
        ("passed", "2x4xf32"),
        ("passed", "5x4xf32"),
    ]
    assert results[0].route == "onnx: opset 11 upgraded to 17"


def test_an_altered_onnx_weight_is_a_mismatch(altered, tmp_path):
    path, inputs = tmp_path / "a.onnx", {"bias": "1x4xf32=0", "x": "1x4xf32=1 2 3 4"}
    assert altered(affine(path), lambda: affine(path, shift=0.01), inputs).outcome == "mismatch"


def test_sizes_of_one_name_must_agree(run, tmp_path):
    result = only(run(job_of(affine(tmp_path / "a.onnx"), {"inputs": ["2x4xf32=1", "3x4xf32=1"]})))
    assert (result.outcome, result.message[:33]) == ("error", "batch is 2 in x, but 3 in bias. M")


def test_inputs_come_from_an_npz_by_name(run, tmp_path):
    np.savez(tmp_path / "in.npz", bias=np.full((1, 4), 7, "f4"), x=np.zeros((1, 4), "f4"))
    case = {"inputs": f"@{tmp_path}/in.npz", "expect": f"@{tmp_path}/in.npz:bias"}
    assert only(run(job_of(affine(tmp_path / "a.onnx"), case))).outcome == "passed"


def test_a_folder_in_onnxs_test_layout_is_a_program_with_its_cases(run, tmp_path):
    (folder := tmp_path / "test_affine").mkdir()
    affine(folder / "model.onnx")
    for index, answer in ((2, 7), (10, 8)):
        (data := folder / f"test_data_set_{index}").mkdir()
        onnx.save_tensor(numpy_helper.from_array(np.zeros((1, 4), "f4")), data / "input_0.pb")
        for name, value in (("input_1", 7), ("output_0", answer)):
            tensor = helper.make_tensor("", TensorProto.FLOAT, [1, 4], [value] * 4)
            onnx.save_tensor(tensor, data / f"{name}.pb")
    assert [(r.program, r.case, r.outcome) for r in run(folder).results] == [
        ("test_affine", "test_data_set_2", "passed"),
        ("test_affine", "test_data_set_10", "mismatch"),
    ]


def test_large_external_weights_are_stored_once_and_the_fetched_module_runs_in_stock_iree(
    fleet, run, tmp_path
):
    path = affine(tmp_path / "big.onnx", 1100, save_as_external_data=True, location="big.data")
    case = {"inputs": ["1x1100xf32=1", "1x1100xf32=0"]}
    targets = [{"device": "cpu"}, {"device": "cuda", "run": False}]
    job = fleet.submit(job_of(path, case, target=targets, keep_outputs=True))
    cpu, cuda = job.wait().results
    assert (cpu.outcome, cuda.outcome) == ("passed", "compiled")
    assert cpu.files["parameters/model.irpa"] == cuda.files["parameters/model.irpa"]
    assert fleet.artifact(cpu.artifact).size < 200_000

    job.download(tmp_path / "all.zip")
    zipfile.ZipFile(tmp_path / "all.zip").extractall(fetched := tmp_path / "fetched")
    stock = [
        installed_toolchain().tool("iree-run-module"),
        "--module=big.cpu.vmfb",
    ]
    stock += [
        "--parameters=model=big.model.irpa",
        "--function=my-graph",
        *(f"--input={i}" for i in case["inputs"]),
    ]
    stock += [f"--expected_output=1x1100xf32=@{next((fetched / 'outputs').iterdir())}"]
    subprocess.run(stock, cwd=fetched, check=True)

    (tmp_path / "big.data").unlink()
    assert "keeps weights in big.data, which is missing" in only(run(path)).message


def test_f64_runs_where_it_is_kept_and_is_refused_where_iree_would_misread_it(run, tmp_path):
    x, y = (helper.make_tensor_value_info(name, TensorProto.DOUBLE, [3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "x"], ["y"])], "square", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, path := tmp_path / "f64.onnx")
    targets = [{"device": "cpu"}, {"device": "vmvx"}, {"device": "vulkan", "run": False}]
    kept, demoted, unrun = run(job_of(path, target=targets)).results
    assert (kept.outcome, demoted.outcome, unrun.outcome) == ("passed", "error", "error")
    assert "Export the model with f32" in demoted.message
    assert (unrun.step, unrun.message) == ("compile", demoted.message)
