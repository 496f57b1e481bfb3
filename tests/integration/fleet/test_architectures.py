"""Which architecture a GPU's code is built for."""

import pytest
from support import adds, job_of, only

from ireefleet import Report

pytestmark = pytest.mark.slow


CUDA = {"device": "cuda"}


def run(cli, gpus, *arguments):
    ran = cli("run", *arguments, "--json", "-", env=gpus.environment)
    return Report.model_validate_json(ran.stdout)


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
