"""Toolchains that nodes install when they are wanted: IREE's releases, and users' own builds."""

import re
from datetime import datetime
from functools import cache

from packaging.version import Version

from ireefleet_jobs.base.value import CheckedDigest, Digest, Value, digest_of

OLDEST_RELEASE = "3.9.0"
_FIRST_WITH_RELATIVE_THRESHOLDS = Version("3.12.0rc0")
DISTRIBUTIONS = ("iree-base-compiler", "iree-base-runtime")
COMPILE_TOOL, LINKER, MODULE_READER = "iree-compile", "iree-lld", "iree-dump-module"
RUN_TOOL, BENCHMARK_TOOL, CPU_TOOL = "iree-run-module", "iree-benchmark-module", "iree-cpuinfo"
_RELEASE = re.compile(r"v?[0-9]{1,4}(\.[0-9]{1,4}){1,2}(rc[0-9]{1,9})?")
"""Narrower than a version, since any other name is a registered toolchain's."""


class Toolchain(Value):
    name: str
    wheels: dict[str, CheckedDigest] = {}
    """By file name."""
    build: dict[str, CheckedDigest] = {}
    """The programs of a build folder and their libraries, each as `MACHINE/NAME`.

    With neither wheels nor a build, the name is a release's version.
    """

    @property
    def digests(self) -> set[Digest]:
        return {*self.wheels.values(), *self.build.values()}

    @property
    def content_id(self) -> str:
        """What tells two builds of one name apart. Empty for a release."""
        files = sorted((self.wheels | self.build).items())
        return digest_of(repr(files).encode())[-16:] if files else ""

    def has(self, tool: str) -> bool:
        """Whether its build has that program, for any machine."""
        return any(path.endswith(f"/{tool}") for path in self.build)


class RegisteredToolchain(Toolchain):
    """A build of IREE that a user has added."""

    added_by: str
    added_at: datetime


def is_release(name: str) -> bool:
    return _RELEASE.fullmatch(name) is not None


def is_supported(release: str) -> bool:
    return Version(release) >= Version(f"{OLDEST_RELEASE}rc0")


@cache
def has_old_comparison(name: str) -> bool:
    """Whether its `iree-run-module` knows only absolute thresholds, and lets a NaN pass."""
    return is_release(name) and Version(name) < _FIRST_WITH_RELATIVE_THRESHOLDS


def release_named(name: str) -> str:
    """A version in full, such as 3.11.0 for `v3.11`."""
    if not is_supported(name):
        raise ValueError(f"IREE {name} is too old. Take {OLDEST_RELEASE} or a later release.")
    version = Version(name)
    candidate = "{}{}".format(*version.pre) if version.pre else ""
    return f"{version.major}.{version.minor}.{version.micro}{candidate}"
