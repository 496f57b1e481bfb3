"""NVIDIA's architectures, and its PTX: the portable code that a driver compiles for its GPU."""

import re

from ireefleet_jobs.devices.inventory import CodeTarget, Device

_LEVELS = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
_ARCH = re.compile(r"sm_(\d{1,4})([af]?)")


def with_older(arch: str) -> tuple[str, ...]:
    """The architecture, and then those whose code its GPUs can also run, the newest first."""
    if not (match := _ARCH.fullmatch(arch)):
        return (arch,)
    older = (f"sm_{level}" for level in reversed(_LEVELS) if level < int(match[1]))
    return tuple(dict.fromkeys((arch, f"sm_{match[1]}", *older)))


def runs_on(code_arch: str, gpu_arch: str) -> bool:
    """Code runs on any later GPU, but `sm_90a` only on sm_90, and `sm_100f` only on sm_10x."""
    code, gpu = _ARCH.fullmatch(code_arch), _ARCH.fullmatch(gpu_arch)
    if not code or not gpu:
        return not code
    needed, has = int(code[1]), int(gpu[1])
    match code[2]:
        case "a":
            return has == needed
        case "f":
            return has >= needed and has // 10 == needed // 10
    return has >= needed


def ptx_of(code: CodeTarget) -> int:
    """The version that it is written in, as LLVM spells it: 84 for 8.4. Zero if it has none."""
    return max(
        (int(each[3:]) for each in code.features if re.fullmatch(r"ptx\d+", each)), default=0
    )


def newest_ptx(device: Device) -> int | None:
    """Give the newest PTX that a GPU's driver loads, by the release notes of the PTX ISA."""
    if not (match := re.fullmatch(r"(\d+)\.(\d+)", device.facts.get("cuda_version", ""))):
        return None
    major, minor = int(match[1]), int(match[2])
    is_one_behind = major == 12 and minor >= 6
    return 10 * (major - 4) + minor - is_one_behind


def show_ptx(version: int) -> str:
    return f"PTX {version // 10}.{version % 10}"


def driver_age(device: Device) -> float:
    """Sorts devices with the oldest driver first."""
    return newest_ptx(device) or float("inf")
