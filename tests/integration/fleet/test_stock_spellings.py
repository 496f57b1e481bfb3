"""What `iree-run-module` and `iree-compile` take, and real suites therefore hold."""

import json

import numpy as np
import pytest
from support import identity, job_of, only, repeat

from ireefleet import SpecError

pytestmark = pytest.mark.slow


INTO_STORAGE = """
func.func @negate(%x: tensor<4xf32>, %room: !hal.buffer {iree.abi.output = 0 : index})
    -> tensor<4xf32> {
  %0 = arith.negf %x : tensor<4xf32>
  return %0 : tensor<4xf32>
}"""
NIBBLES = """func.func @widen(%x: tensor<4xi4>) -> (tensor<4xi32>, tensor<4xi4>) {
  %0 = arith.extui %x : tensor<4xi4> to tensor<4xi32>
  return %0, %x : tensor<4xi32>, tensor<4xi4>
}"""
TWO_DEVICES = """
func.func @relay(%x: tensor<3xf32> {iree.abi.affinity = #hal.device.promise<@near>})
    -> (tensor<3xf32> {iree.abi.affinity = #hal.device.promise<@far>}) {
  %squared = arith.mulf %x, %x : tensor<3xf32>
  %moved = flow.tensor.transfer %squared : tensor<3xf32> to #hal.device.promise<@far>
  %doubled = arith.addf %moved, %moved : tensor<3xf32>
  return %doubled : tensor<3xf32>
}"""
PAIR = identity(["tensor<3xf32>", "tensor<2xi32>"])
PAIR_VALUES = ["3xf32=1 2 3", "2xi32=4 5"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arrays = np.float32([1, 2, 3]), np.int32([4, 5])
    with (tmp_path / "both.npy").open("wb") as file:
        for array in arrays:
            np.save(file, array)
    (tmp_path / "both.bin").write_bytes(b"".join(array.tobytes() for array in arrays))
    (tmp_path / "room.bin").write_bytes(bytes(16))
    (tmp_path / "packed.bin").write_bytes(bytes([0x21, 0xF3]))


@pytest.mark.parametrize(
    ("source", "inputs", "expect"),
    [
        (INTO_STORAGE, ["4xf32=1 2 3 4", "&4xf32"], "4xf32=-1 -2 -3 -4"),
        (INTO_STORAGE, ["4xf32=1 2 3 4", "&4xf32=@room.bin"], "4xf32=-1 -2 -3 -4"),
        (PAIR, "*both.npy", PAIR_VALUES),
        (PAIR, PAIR_VALUES, "*both.npy"),
        (PAIR, ["@both.npy", "+both.npy"], PAIR_VALUES),
        (PAIR, ["3xf32=@both.bin", "2xi32=+both.bin"], ["3xf32=+1 +2 +3", "2xi32=+4 +5"]),
        (NIBBLES, "4xi4=@packed.bin", ["4xi32=1 2 3 15", "4xi4=1 2 3 -1"]),
        (NIBBLES, "4xi4=1 2 3 15", ["4xi32=1 2 3 15", "4xi4=@packed.bin"]),
    ],
    ids=range(8),
)
def test_a_spelling_passes_here_and_in_the_reproducer(fleet, run, source, inputs, expect):
    result = only(run(job_of(source, {"inputs": inputs, "expect": expect})))
    assert result.outcome == "passed", result.message
    assert repeat(fleet, result).returncode == 0


def test_one_wrong_nibble_is_a_mismatch(fleet, run):
    case = {"inputs": "4xi4=@packed.bin", "expect": ["(ignored)", "4xi4=1 2 3 -2"]}
    result = only(run(job_of(NIBBLES, case)))
    assert "got -1, expected -2" in result.message and result.arrays[1].tolist() == [1, 2, 3, -1]
    assert repeat(fleet, result).returncode == 1


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        (["*both.npy", "+both.npy"], "no further tensor"),
        (["3xf32=@both.bin", "4xi32=+both.bin"], "it has 8 bytes"),
        (["3xf32=@both.bin"], "it has 20 bytes"),
        ({"a": "*both.npy"}, "as a list"),
    ],
)
def test_a_file_that_does_not_hold_what_is_asked_is_refused(fleet, inputs, said):
    with pytest.raises(SpecError, match=said):
        fleet.submit(job_of(PAIR, {"inputs": inputs}))


def test_a_flag_that_takes_a_list_keeps_all_its_values(run):
    flags = [f"--iree-hal-target-device={each}" for each in ("near=local[0]", "far=local[1]")]
    result = only(run(job_of(TWO_DEVICES, target={"run": False, "flags": flags})))
    assert result.outcome == "compiled", result.message


def test_configs_of_one_name_go_by_their_stems(fleet, tmp_path):
    flags = ["--iree-hal-target-backends=vmvx"]
    for stem in ("O0", "O2"):
        config = {"config_name": "cpu", "iree_compile_flags": [*flags, f"--iree-opt-level={stem}"]}
        (tmp_path / f"{stem}.json").write_text(json.dumps(config))
    job = job_of(PAIR, {"inputs": PAIR_VALUES, "expect": PAIR_VALUES})
    report = fleet.submit(job, configs=["O0.json", "O2.json"]).wait()
    assert [(r.target, r.outcome) for r in report.results] == [("O0", "passed"), ("O2", "passed")]
