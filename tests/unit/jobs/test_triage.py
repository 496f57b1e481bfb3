from ireefleet_jobs.results.causes import group_failures, normalised
from ireefleet_jobs.results.report import Result
from ireefleet_workers.base.diagnostics import compiler_cause

ILLEGAL = """model.mlir:{0}:10: error: failed to legalize operation 'torch.operator' that was \
explicitly marked illegal: %{0} = "torch.operator"(%arg0) <{{name = "{1}"}}> : (tensor<{0}xf32>)
"""


def result(cause=None):
    outcome = "error" if cause else "passed"
    return Result(program="p", case="c", target="t", outcome=outcome, step="compile", cause=cause)


def test_a_cause_has_the_operation_but_no_place_size_or_name():
    causes = [
        compiler_cause(ILLEGAL.format(*each))
        for each in ((4, "onnx.If"), (17, "onnx.If"), (4, "onnx.Loop"))
    ]
    assert causes[0] == causes[1] == "failed to legalize operation 'onnx.If'" != causes[2]
    said = "a.mlir:3:1: error: 'tensor.cast' op type 'tensor<{0}x?xf32>' of %arg{0} is over {0}"
    assert normalised(said.format(2)) == normalised(said.format(128))


def test_groups_come_largest_first_and_leave_out_what_passed():
    groups = group_failures(map(result, ["rare", None, "common", "common"]))
    assert [(group.cause, group.count) for group in groups] == [("common", 2), ("rare", 1)]
