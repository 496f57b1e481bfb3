import pytest
from support import adds, job_of

from ireefleet import NotFoundError

pytestmark = pytest.mark.end_to_end

CPU_AND_VMVX = [{"device": "cpu"}, {"device": "vmvx"}]
ADD_THEN_SUBTRACT = """func.func @main(%x: tensor<2xf64>, %y: tensor<2xf64>, %z: tensor<2xf64>)
    -> tensor<2xf64> {
  %0 = arith.addf %x, %y : tensor<2xf64>
  %1 = arith.subf %0, %z : tensor<2xf64>
  return %1 : tensor<2xf64>
}"""


def test_devices_that_differ_all_say_so_and_none_is_taken_as_right(run):
    """VMVX computes f64 as f32, in which 1 + 1e10 is 1e10."""
    far, near = ({"inputs": ["2xf64=1.1", f"2xf64={y}", f"2xf64={y}"]} for y in (1e10, 1))
    results = run(job_of(ADD_THEN_SUBTRACT, far, near, target=CPU_AND_VMVX)).results
    assert [result.outcome for result in results] == ["disagreed", "ran"] * 2
    assert results[0].message == results[2].message
    assert "2 of 2 elements differ" in results[0].message
    assert "expected" not in results[0].message
    assert results[2].arrays[0].tolist() == [0, 0]
    assert results[1].message.startswith("It agrees with vmvx")


def test_a_drained_device_takes_no_work_until_it_is_restored(fleet, run):
    (device,) = fleet.drain(f"{fleet.nodes()[0].name}/vmvx")
    try:
        drained = run(job_of(adds(1.0), target=CPU_AND_VMVX)).results
    finally:
        fleet.restore(device)
    assert [result.outcome for result in drained] == ["ran", "unplaceable"]
    assert f"{device} is drained" in drained[1].message
    (status,) = fleet.check(device)
    assert status.health == "healthy"
    assert {"drained", "restored", "first seen"} <= {event.what for event in status.history}
    with pytest.raises(NotFoundError, match="no device 'nowhere'"):
        fleet.drain("nowhere")
