"""Stored inputs and outputs beside an ONNX model are its cases, whatever the model is called."""

import shutil

import pytest
from support import CASES, only

ZOO = CASES / "zoo_layout"
"""Its stored output is wrong on purpose."""


@pytest.mark.parametrize("source", [ZOO, ZOO / "tinynet-7.onnx"])
def test_a_data_set_is_checked_whatever_its_model_is_called(run, source):
    result = only(run(source))
    assert (result.program, result.case) == ("tinynet-7", "test_data_set_0")
    assert result.outcome == "mismatch"


def test_data_sets_beside_several_models_are_never_passed_over(run, tmp_path):
    folder = shutil.copytree(ZOO, tmp_path / "zoo")
    other = shutil.copy(folder / "tinynet-7.onnx", folder / "other.onnx")
    results = run(folder).results
    assert [each.outcome for each in results] == ["error", "error"]
    assert "Call that one model.onnx" in results[0].message
    other.rename(folder / "model.onnx")
    outcomes = {each.program: each.outcome for each in run(folder).results}
    assert outcomes == {"model": "mismatch", "tinynet-7": "passed"}
