"""What a node that has no compiler is given in its place. A bundle's machine is such a node."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.devices.inventory import CodeTarget, Device


@dataclass(frozen=True)
class PrebuiltSoftware:
    software: dict[str, str]
    """The toolchain and the frameworks that made its modules and its expected outputs."""
    known_good: dict[str, Path]
    """The known-good suite, by `KIND:ARCH`, or by `KIND` where one module serves all."""
    cpu_features: frozenset[str]
    """All that its modules need."""
    cpu_info: Path
    """IREE's program that says which features the CPU has."""

    def suite_for(self, device: Device) -> Path | None:
        return self.known_good.get(f"{device.kind}:{device.arch}") or self.known_good.get(
            device.kind
        )

    def cpu(self) -> CodeTarget:
        """That program knows the features that kernels use. Any other is taken to be there."""
        listing = subprocess.run([self.cpu_info], capture_output=True, text=True, check=True).stdout
        absent = {line.split()[0] for line in listing.splitlines() if line.endswith(" 0")}
        features = tuple(sorted(self.cpu_features - absent))
        return CodeTarget(kind="cpu", arch="generic", machine=os.uname().machine, features=features)
