"""A file that cannot be read, or that we cannot judge, is never passed or blamed on IREE."""

import numpy as np
import onnx
from support import CASES, job_of, only

from ireefleet.reports.wording import owner_of, part_of_iree

ANSWER = """func.func @answer() -> i32 {
  %0 = arith.constant 41 : i32
  return %0 : i32
}
"""
LIT = "// RUN: iree-run-mlir %s | FileCheck %s\n// CHECK: i32=42\n"
ASSERTING = """func.func @asserting() {
  %0 = util.unfoldable_constant dense<1> : tensor<i32>
  check.expect_eq_const(%0, dense<1> : tensor<i32>) : tensor<i32>
  return
}
"""


def test_a_file_that_cannot_be_read_is_its_own_fault(run, tmp_path):
    (tmp_path / "junk.onnx").write_bytes(bytes(range(7, 200)))
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "typo.mlir").write_text(ANSWER.replace("constant", "konstant"))
    model = onnx.load(CASES / "zoo_layout/tinynet-7.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(999, "f"), "more"))
    onnx.save(model, tmp_path / "lacking.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "weights").unlink()
    results = run(tmp_path).results
    assert [each.program for each in results] == ["empty", "junk", "lacking", "typo"]
    for result in results:
        assert (result.outcome, owner_of(result)) == ("error", "the file's fault: bad_source")
        assert "no bug in IREE" in part_of_iree(result)


def test_valid_mlir_that_does_not_compile_may_still_be_a_bug_in_iree(run):
    sine = """func.func @main(%x: tensor<2xf64>) -> tensor<2xf64> {
      %0 = math.sin %x : tensor<2xf64>
      return %0 : tensor<2xf64>
    }"""
    result = only(run(job_of(sine)))
    assert result.code == "diagnostic" and "may well be a bug in IREE" in part_of_iree(result)


def test_checks_in_comments_are_an_error_since_they_are_not_evaluated(run):
    results = {each.case: each for each in run(job_of(LIT + ANSWER + ASSERTING)).results}
    assert (results["answer"].outcome, results["asserting"].outcome) == ("error", "passed")
    assert "lines are not evaluated" in results["answer"].message


def test_a_file_with_checks_in_comments_still_takes_cases_and_compiles(run):
    source = LIT + ANSWER + ASSERTING
    stated = job_of(source, {"function": "answer", "inputs": [], "expect": "i32=42"})
    assert only(run(stated)).outcome == "mismatch"
    assert only(run(job_of(source, target={"run": False}))).outcome == "compiled"
