"""`Fleet.compile`: a module that is called in the user's own process."""

import numpy as np
import pytest
from support import adds, job_of, only

from ireefleet import JobFailedError, RequestError

COUNTER = """
util.global private mutable @total = dense<0.0> : tensor<2xf32>
func.func @add(%x: tensor<2xf32>) -> tensor<2xf32> {
  %old = util.global.load @total : tensor<2xf32>
  %new = arith.addf %old, %x : tensor<2xf32>
  util.global.store %new, @total : tensor<2xf32>
  return %new : tensor<2xf32>
}
func.func @save(%n: i32) -> (i32, tensor<2xf32>) {
  %total = util.global.load @total : tensor<2xf32>
  return %n, %total : i32, tensor<2xf32>
}"""


def test_it_keeps_its_state_and_each_instance_has_its_own(fleet):
    one, other = fleet.compile(COUNTER), fleet.compile(COUNTER)
    first, second = one.add([1, 2]), one.add(np.float32([10, 20]))
    assert (first.tolist(), second.tolist(), first.dtype) == ([1, 2], [11, 22], np.float32)
    first[:] = 0  # Outputs are the caller's own.
    number, total = one["save"](7)
    assert (number, total.tolist(), other.add([0, 0]).tolist()) == (7, [11, 22], [0, 0])


def test_what_it_saves_is_a_ready_module(fleet, run, tmp_path):
    module = fleet.compile(adds(1.0), target="vmvx")
    assert module([1, 2]).tolist() == [2, 3]
    assert module.save(tmp_path / "add.vmfb") == [tmp_path / "add.vmfb"]
    case = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3"}
    assert only(run(job_of(tmp_path / "add.vmfb", case))).outcome == "passed"


def test_a_call_that_does_not_fit_is_refused_before_it_runs(fleet):
    module = fleet.compile(COUNTER)
    for call, said in [
        (lambda: module.add([1, 2, 3]), "is 3xi64, but must be 2xf32"),
        (lambda: module["save"](1.5), "must be i32"),
        (lambda: module.add(), "takes 1 input"),
        (lambda: module.add("words"), "cannot be passed"),
        (lambda: module([1, 2]), "Say which function"),
    ]:
        with pytest.raises(RequestError, match=said):
            call()
    with pytest.raises(AttributeError, match="Did you mean 'add'"):
        module.ad([1, 2])


def test_a_model_that_does_not_compile_raises_with_the_diagnostic(fleet):
    with pytest.raises(JobFailedError, match="undeclared SSA value"):
        fleet.compile(adds(1.0).replace("%x, %c", "%x, %nothing"))


def test_a_module_for_a_device_that_is_not_here_can_only_be_saved(fleet, tmp_path):
    module = fleet.compile(adds(1.0), target="metal")
    assert module.save(tmp_path / "add.vmfb")[0].stat().st_size
    with pytest.raises(RequestError, match="cannot load the module on metal"):
        module([1, 2])
