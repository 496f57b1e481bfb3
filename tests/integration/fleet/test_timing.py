"""What is timed and how it is reported. How well is for `benchmarks/verdicts.py` to show."""

import pytest
from support import adds, job_of, only

from ireefleet import JobSpec, SpecError

pytestmark = pytest.mark.slow


QUICK = {"time": "30ms"}
ONE_TWO = {"inputs": "2xf32=1 2", "expect": "2xf32=2 3", "benchmark": QUICK}
CANCELS = """func.func @main(%x: tensor<2xf64>, %y: tensor<2xf64>, %z: tensor<2xf64>)
  -> tensor<2xf64> {
  %0 = arith.addf %x, %y : tensor<2xf64>
  %1 = arith.subf %0, %z : tensor<2xf64>
  return %1 : tensor<2xf64>
}"""


TUNING_SPEC = """module @spec attributes {transform.with_named_sequence} {
  transform.named_sequence @main(%op: !transform.any_op {transform.readonly}) -> !transform.any_op
      attributes {iree_codegen.tuning_spec_entrypoint} {
    transform.yield %op : !transform.any_op
  }
}"""


def test_a_timing_has_its_samples_its_method_and_the_compiles_cost(fleet, run):
    settings = QUICK | {"threads": 1, "samples": 12, "dispatches": True, "profile": True}
    result = only(run(job_of(adds(1.0), ONE_TWO | {"benchmark": settings})))
    timing, cost = result.timing, result.compile
    assert timing.samples == len(timing.samples_ms) >= 12
    assert (timing.threads, timing.overhead_ms > 0) == (1, True)
    assert (cost.dispatches, cost.size) == (1, len(fleet.read(result.artifact)))
    assert cost.seconds > 0 and cost.peak_memory > 10 << 20
    assert b"main_dispatch_0" in fleet.read(result.files["timing/dispatches.txt"])
    assert fleet.read(result.files["timing/profile.ireeprof"])


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
def test_a_streamed_module_is_verified_and_timed_with_fences(fleet, run, device, vulkan):
    streamed = ONE_TWO | {"benchmark": QUICK | {"mode": "streamed"}}
    result = only(run(job_of(adds(1.0), streamed, target={"device": device})))
    assert (result.outcome, result.timing.mode) == ("passed", "streamed")
    assert "async-external" in fleet.artifact(result.artifact).command


def test_rivals_on_one_device_take_turns_and_others_say_that_the_hardware_differs(run):
    targets = [{"name": "a"}, {"name": "b", "against": "a"}, {"device": "vmvx", "against": "a"}]
    report = run(job_of(adds(1.0), ONE_TWO, target=targets))
    base, twin, other = report.results
    assert (base.comparison, twin.comparison.interleaved, twin.comparison.is_unlike) == (
        None,
        True,
        False,
    )
    assert twin.timing.samples == base.timing.samples
    assert twin.timing.samples_ms != base.timing.samples_ms
    assert not other.comparison.interleaved
    assert "The hardware differs" in other.comparison.note
    assert base.timing.heat == twin.timing.heat != other.timing.heat


def test_a_rival_whose_baseline_fails_says_that_it_was_not_compared(run):
    programs = [
        {"name": "old", "source": adds(2.0), "case": ONE_TWO},
        {"name": "new", "source": adds(1.0), "case": ONE_TWO, "against": "old"},
    ]
    old, new = run(JobSpec(program=programs)).results
    assert (old.outcome, new.comparison) == ("mismatch", None)
    assert any("not compared" in warning for warning in new.warnings)
    with pytest.raises(SpecError, match="Did you mean 'old'"):
        run(JobSpec(program=[programs[0], programs[1] | {"against": "olde"}]))


def test_a_sweep_survives_bad_variants_times_equal_modules_once_and_names_a_winner(run):
    """In f32, 1 + 1e10 is 1e10."""
    broken, demoting = "--iree-llvmcpu-target-triple=nothing", "--iree-input-demote-f64-to-f32"
    target = {"sweep": ["", "--iree-opt-level=O0", broken, demoting]}
    case = {
        "inputs": ["2xf64=1", "2xf64=1e10", "2xf64=1e10"],
        "expect": "2xf64=1",
        "benchmark": QUICK,
    }
    report = run(job_of(CANCELS, case, target=target))
    plain, same, refused, wrong = report.results
    assert (report.exit_status, plain.variant, same.variant) == (0, "default", "opt-level=O0")
    assert (refused.step, wrong.outcome, wrong.timing) == ("compile", "mismatch", None)
    assert [result.is_winner for result in report.results] == [True, False, False, False]
    assert same.timing.samples_ms == plain.timing.samples_ms
    assert run(job_of(CANCELS, case, target={"sweep": [broken, demoting]})).exit_status == 1


def test_a_flag_in_a_sweep_may_name_a_file(run, tmp_path):
    specs = {"sound": TUNING_SPEC, "broken": "not MLIR"}
    for name, text in specs.items():
        (tmp_path / f"{name}.mlir").write_text(text)
    sweep = [f"--iree-codegen-tuning-spec-path={tmp_path}/{name}.mlir" for name in specs]
    sound, broken = run(job_of(adds(1.0), ONE_TWO, target={"sweep": sweep})).results
    assert (sound.variant, sound.outcome) == ("codegen-tuning-spec-path=sound.mlir", "passed")
    assert (broken.step, "'not'" in broken.message) == ("compile", True), broken.message


def test_each_rival_keeps_its_own_method_and_a_flag_that_hides_the_difference_is_refused(
    fleet, run
):
    before = run(job_of(adds(1.0), ONE_TWO | {"name": "kept"}))
    streamed = ONE_TWO | {"name": "kept", "benchmark": QUICK | {"mode": "streamed"}}
    after = run(job_of(adds(1.0), streamed, ONE_TWO))
    old, new, added = fleet.compare(before.job, after.job).wait().results
    assert (old.timing.mode, new.timing.mode, new.comparison.is_unlike) == (
        "sync",
        "streamed",
        True,
    )
    assert added.comparison is None
    with pytest.raises(SpecError, match="the very flag"):
        run(
            job_of(
                adds(1.0),
                target={"sweep": ["", "--iree-opt-level=O3"]},
                program={"flags": "--iree-opt-level=O2"},
            )
        )
