"""Toolchains that nodes install when they are wanted: IREE's releases, and users' own wheels."""

import re
from datetime import datetime

from ireefleet_jobs.base.value import CheckedDigest, Value

OLDEST_RELEASE = "3.9.0"
DISTRIBUTIONS = ("iree-base-compiler", "iree-base-runtime")
_RELEASE = re.compile(r"v?([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?(?:rc([0-9]{1,9}))?")


class Toolchain(Value):
    name: str
    wheels: dict[str, CheckedDigest] = {}
    """By file name. With none, the name is a release's version."""


class RegisteredToolchain(Toolchain):
    added_by: str
    added_at: datetime


def is_release(name: str) -> bool:
    return _RELEASE.fullmatch(name) is not None


def release_order(version: str) -> tuple[float, ...]:
    parts = _RELEASE.fullmatch(version)
    assert parts
    return (int(parts[1]), int(parts[2]), int(parts[3] or 0), float(parts[4] or "inf"))


def has_old_comparison(name: str) -> bool:
    """Whether its `iree-run-module` knows only absolute thresholds, and lets a NaN pass."""
    return is_release(name) and release_order(name) < release_order("3.12.0rc0")


def release_named(name: str) -> str:
    """A version in full, such as 3.11.0 for `v3.11`."""
    *numbers, candidate = order = release_order(name)
    if order < release_order(f"{OLDEST_RELEASE}rc0"):
        raise ValueError(f"IREE {name} is too old. Take {OLDEST_RELEASE} or a later release.")
    return ".".join(map(str, numbers)) + (f"rc{candidate:.0f}" if "rc" in name else "")
