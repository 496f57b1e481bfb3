"""Flags of `iree-run-module`, as a suite's configs and cases give them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from ireefleet_jobs.iree.flags import name_of

_THRESHOLDS = {f"--expected_{name}_threshold": name for name in ("f16", "bf16", "f32", "f64")}
_THRESHOLDS["--expected_rtol"] = "rtol"
_WITHOUT_EFFECT = ("--output_max_element_count", "--print_statistics", "--module_mode")
"""These change what the tool prints or how it reads a file, but never its verdict."""
_DEVICES = ("local-sync", "local-task", "vulkan", "cuda", "hip", "metal")


@dataclass
class RunFlags:
    device: str | None = None
    thresholds: dict[str, float] = field(default_factory=dict)
    """Those that were stated: by element type, `rtol`, and `exact` as 0 or 1."""

    @staticmethod
    def parse(flags: Iterable[str], *, of_a_case: bool = False) -> "RunFlags":
        parsed = RunFlags()
        for flag in flags:
            name, value = name_of(flag), flag.partition("=")[2].strip('"')
            if name in _THRESHOLDS:
                parsed.thresholds[_THRESHOLDS[name]] = _threshold(flag, value)
            elif name == "--equality_mode" and value in ("exact", "approximate"):
                parsed.thresholds["exact"] = value == "exact"
            elif name == "--device" and not of_a_case:
                parsed.device = _device(flag, value.lower().removesuffix("://"))
            elif name not in _WITHOUT_EFFECT:
                raise ValueError(
                    f"the run flag {flag} is not supported. Remove it. Those that are: "
                    f"{'' if of_a_case else '--device, '}--expected_TYPE_threshold, "
                    "--expected_rtol and --equality_mode."
                )
        return parsed


def spell_thresholds(thresholds: dict[str, float]) -> list[str]:
    if thresholds.get("exact"):
        return ["--equality_mode=exact"]
    return [
        f"{flag}={thresholds[key]:.9g}" for flag, key in _THRESHOLDS.items() if key in thresholds
    ]


def _threshold(flag: str, value: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{flag} needs a number that is not negative, such as 0.001.")
    return number


def _device(flag: str, name: str) -> str:
    if name not in _DEVICES:
        raise ValueError(
            f"the run flag {flag} is not supported. Name only a driver, and the fleet picks the "
            f"device: {', '.join(_DEVICES)}."
        )
    return name
