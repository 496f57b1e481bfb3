"""Programs that check themselves, as IREE's own end-to-end tests do."""

import pytest
from support import job_of, only, repeat

KINDS = {
    "true": ("i32", "1", "0", "check.expect_true(%x) : i32"),
    "false": ("i32", "0", "1", "check.expect_false(%x) : i32"),
    "all_true": ("tensor<2xi32>", "[1, 2]", "[1, 0]", "check.expect_all_true(%x) : TYPE"),
    "eq": (
        "tensor<2xi32>",
        "[1, 2]",
        "[1, 3]",
        "check.expect_eq_const(%x, dense<[1, 2]> : TYPE) : TYPE",
    ),
    "eq_bits": (
        "tensor<f32>",
        "0.0",
        "-0.0",
        "check.expect_eq_const(%x, dense<0.0> : TYPE) : TYPE",
    ),
    "almost": (
        *("tensor<2xf32>", "[1.00005, 2.0]", "[1.001, 2.0]"),
        "check.expect_almost_eq_const(%x, dense<[1.0, 2.0]> : TYPE) : TYPE",
    ),
    "stated_tolerance": (
        *("tensor<2xf16>", "[1.0, 104.0]", "[1.0, 110.0]"),
        "check.expect_almost_eq_const(%x, dense<[1.0, 100.0]> : TYPE, atol 0.0, rtol 0.05) : TYPE",
    ),
    "nan": (
        *("tensor<f32>", "1.0", "0x7FC00000"),
        "check.expect_almost_eq_const(%x, dense<1.0> : TYPE) : TYPE",
    ),
}
BRANCHES = """
func.func private @helper(%x: i32) {
  check.expect_true(%x) : i32
  return
}
func.func @only_if(%c: i32) {
  %0 = arith.trunci %c : i32 to i1
  scf.if %0 { func.call @helper(%c) : (i32) -> () }
  return
}
func.func @once_and_if(%c: i32) {
  %one = util.unfoldable_constant 1 : i32
  check.expect_true(%one) : i32
  func.call @only_if(%c) : (i32) -> ()
  return
}"""


def function(name, type, value, assertion):
    constant = f"dense<{value}>" if "tensor" in type else value
    return f"""func.func @{name}() {{
      %x = util.unfoldable_constant {constant} : {type}
      {assertion.replace("TYPE", type)}
      return
    }}\n"""


@pytest.fixture(scope="module")
def results(run):
    source = "".join(
        function(f"{kind}_{side}", type, value, assertion)
        for kind, (type, right, wrong, assertion) in KINDS.items()
        for side, value in (("right", right), ("wrong", wrong))
    )
    return {result.case: result for result in run(source).results}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_assertion_is_the_verdict(results, kind):
    right, wrong = results[f"{kind}_right"], results[f"{kind}_wrong"]
    assert (right.outcome, right.warnings, wrong.outcome) == ("passed", [], "mismatch")


@pytest.mark.parametrize("kind", ["false", "eq_bits", "stated_tolerance"])
@pytest.mark.slow
def test_a_reproducer_evaluates_them_too(fleet, run, kind):
    type, right, wrong, assertion = KINDS[kind]
    source = function("right", type, right, assertion) + function("wrong", type, wrong, assertion)
    assert [repeat(fleet, each).returncode for each in run(source).results] == [0, 1]


def test_a_failure_has_both_values(fleet, results):
    result = results["eq_wrong"]
    assert "assertion 1 (check.expect_eq)" in result.message
    assert "got: 1 3\n  expected: 1 2" in result.message
    assert [array.tolist() for array in result.arrays] == [[1, 3], [1, 2]]
    assert "checks itself" in fleet.explain(result.id).explanations[0].message


def test_an_assertion_that_was_not_evaluated_is_never_hidden(run):
    cases = [{"function": f, "inputs": n} for f in ("only_if", "once_and_if") for n in "10"]
    taken, never, both, partly = run(job_of(BRANCHES, *cases)).results
    assert [(each.outcome, each.warnings) for each in (taken, both)] == [("passed", [])] * 2
    assert never.outcome == "error" and "evaluated none of its assertions" in never.message
    assert partly.outcome == "passed" and "Only 1 of the 2 assertions" in partly.warnings[0]


def test_a_ready_module_is_judged_by_its_assertions_too(fleet, run, results, tmp_path):
    fleet.download(results["eq_wrong"].artifact, tmp_path / "checks.vmfb")
    result = only(run(job_of(tmp_path / "checks.vmfb", {"function": "eq_wrong"})))
    assert result.outcome == "mismatch"


def test_nested_files_of_one_name_stay_apart(run, tmp_path):
    type, right, wrong, assertion = KINDS["eq"]
    for folder, value in (("a", right), ("b", wrong)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "add.mlir").write_text(function("add", type, value, assertion))
    outcomes = {each.program: each.outcome for each in run(tmp_path).results}
    assert outcomes == {"a/add": "passed", "b/add": "mismatch"}
