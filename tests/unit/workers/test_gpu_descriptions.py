"""GPUs as their drivers describe them."""

import pytest

from ireefleet_workers.machine import probe


def cuda(capability, uuid="0a-0b", index="0"):
    facts = {"gpu-compute-capability": capability, "index": index}
    return probe.gpu_device("n", "cuda", {"path": f"GPU-{uuid}", "name": "GPU", "facts": facts})


def vulkan_twin(uuid, name="GPU", vendor="0x10de"):
    listed = {"path": f"GPU-{uuid}", "name": name, "facts": {"vendor_id": vendor}}
    return probe.gpu_device("n", "vulkan", listed)


def test_one_gpu_is_one_physical_device_and_hiding_it_from_cuda_hides_it_from_vulkan():
    found = [cuda("9.0", "0a-0b", "3"), vulkan_twin("0A0B"), vulkan_twin("ffff")]
    seen, twin = probe.join_twins(found, {"CUDA_VISIBLE_DEVICES": "3"})
    assert (twin.kind, twin.physical, twin.facts["index"]) == ("vulkan", seen.physical, "3")
    assert twin.facts["vulkan_target"] == "sm_90"
    assert len(probe.join_twins(found, {})) == 3


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("NVIDIA GeForce RTX 4090", "sm_89"),
        ("NVIDIA RTX 2000 Ada Generation", "sm_89"),
        ("Quadro RTX 4000", "sm_75"),
        ("NVIDIA RTX A6000", "sm_86"),
        ("NVIDIA A100-SXM4-80GB", "sm_80"),
        ("NVIDIA GeForce RTX 5080", "sm_120"),
        ("AMD Radeon RX 7900 XTX (RADV NAVI31)", "rdna3"),
        ("AMD Radeon Graphics (RADV GFX1201)", "rdna4"),
        ("Mali-G710", "mali-g710"),
        ("Intel(R) Arc(tm) A770 Graphics (DG2)", None),
        ("AMD Radeon RX 580 Series (RADV POLARIS10)", None),
    ],
)
def test_a_vulkan_device_has_its_own_target_where_iree_has_one(name, target):
    assert vulkan_twin("0a", name).facts.get("vulkan_target") == target
