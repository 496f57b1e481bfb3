"""Which architecture a GPU's code is built for."""

import re

import pytest
import tomlkit
from support import adds, job_of, only

pytestmark = pytest.mark.slow


CUDA = {"device": "cuda"}


def test_an_architecture_that_iree_lacks_is_stepped_down_but_a_users_flag_is_not(run):
    targets = [
        {"name": "suffix", "arch": "sm_90a"},
        {"name": "known", "arch": "sm_86"},
        {"name": "flag", "flags": ["--iree-cuda-target=sm_90"]},
        {"name": "typo", "arch": "h100"},
    ]
    job = job_of(adds(1.0), target=[CUDA | each | {"run": False} for each in targets])
    suffix, known, flag, typo = run(job).results
    assert typo.message.startswith("Is 'h100' an architecture that IREE knows")
    assert (suffix.outcome, suffix.arch) == ("compiled", "sm_89")
    assert "does not know sm_90a, so it was built for sm_89" in suffix.warnings[0]
    assert (known.outcome, known.arch, known.warnings) == ("compiled", "sm_86", [])
    assert (flag.outcome, flag.arch) == ("error", "sm_90")
    assert 'state arch = "sm_90"' in flag.message


def test_vulkans_host_says_so_when_the_device_has_no_target_of_its_own(run, vulkan):
    result = only(run(job_of(adds(1.0), target={"device": "vulkan", "arch": "host"})))
    assert (result.outcome, result.arch) == ("ran", "vp_android_baseline_2022")
    assert "IREE has no target for llvmpipe" in result.warnings[0]


ROW_SUMS = """
func.func @main(%x: tensor<32x32xf32>) -> tensor<32xf32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<32x32xf32>, tensor<f32>) -> tensor<32xf32>
  return %0 : tensor<32xf32>
}"""
MARKS_NON_WRITABLE = re.compile(rb"(?s)\x47\x00\x03\x00....\x18\x00\x00\x00")
"""SPIR-V's `OpDecorate %any NonWritable`, with which NVIDIA's driver gives wrong sums."""


def test_vulkan_code_for_nvidia_marks_nothing_as_non_writable_unless_it_is_asked_to(cli, tmp_path):
    targets = {
        "stepped-down": {"arch": "sm_90"},
        "family": {"arch": "ampere"},
        "flag": {"flags": ["--iree-vulkan-target=sm_86"]},
        "asked": {"arch": "sm_86", "flags": ["--iree-vulkan-dispatch-abi=descriptors"]},
        "amd": {"arch": "rdna3"},
    }
    (tmp_path / "sums.mlir").write_text(ROW_SUMS)
    job = {
        "program": [{"source": "sums.mlir"}],
        "target": [{"name": name, "device": "vulkan"} | each for name, each in targets.items()],
    }
    (tmp_path / "job.toml").write_text(tomlkit.dumps(job))
    assert cli("run", "job.toml", "--compile-only", "--out=out").returncode == 0
    modules = {name: (tmp_path / f"out/sums.{name}.vmfb").read_bytes() for name in targets}
    assert [name for name in targets if MARKS_NON_WRITABLE.search(modules[name])] == [
        "asked",
        "amd",
    ]
