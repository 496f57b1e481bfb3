"""From a target, its flags and a device to the compiler's command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.backends import BACKENDS, BY_COMPILER_NAME, Backend
from ireefleet_jobs.devices import Device
from ireefleet_jobs.flags import layer, name_of, value_of

_DEVICE = "--iree-hal-target-device"
_BACKENDS = "--iree-hal-target-backends"
_LOCAL_BACKENDS = "--iree-hal-local-target-device-backends"


@dataclass(frozen=True)
class Aim:
    """What a target comes to once the user's flags have had their say."""

    backend: Backend
    arch: str | None
    """None until a device is chosen."""
    flags: tuple[str, ...]
    stock: bool = False
    """We add no flags, except to say what `host` is."""

    @staticmethod
    def of(kind: str, arch: str | None, flags: Sequence[str], *, stock: bool = False) -> "Aim":
        backend = _backend_in(flags, BACKENDS[kind])
        stated = backend.stated_arch(arch if backend.kind == kind else None, flags)
        if stock and not stated and not _names_the_host(flags):
            stated = backend.baseline
        return Aim(backend, stated, tuple(flags), stock)

    @property
    def has_unusual_arch(self) -> bool:
        return self.arch is not None and not re.fullmatch(self.backend.usual_archs, self.arch)

    def arch_on(self, device: Device | None) -> str:
        return self.arch or (self.backend.arch_for(device) if device else self.backend.baseline)

    def compiler_flags(self, device: Device | None) -> tuple[str, ...]:
        """Ours, then the user's, with `host` resolved to the device that will run the code."""
        backend = self.backend
        if self.stock and not _names_the_host(self.flags):
            return self.flags
        aimed = backend.arch_flags(self.arch_on(device), None if self.arch else device, self.flags)
        # The user's flags of these names went into `aimed`, and must not replace it.
        absorbed = {name_of(flag) for flag in aimed}
        theirs = [
            flag
            for flag in self.flags
            if name_of(flag) not in absorbed and not flag.endswith("-features=host")
        ]
        if self.stock:
            return layer(aimed, theirs, as_given=True)
        choice = () if value_of(theirs, _BACKENDS) else backend.device_flags
        return layer([*choice, *aimed, *backend.fixed_flags], theirs)


def _names_the_host(flags: Sequence[str]) -> bool:
    return any(flag.endswith(("-cpu=host", "-features=host")) for flag in flags)


def _backend_in(flags: Sequence[str], default: Backend) -> Backend:
    device = value_of(flags, _DEVICE)
    if named := value_of(flags, _BACKENDS) or value_of(flags, _LOCAL_BACKENDS):
        return BY_COMPILER_NAME.get(named.split(",")[0], default)
    chosen = [b for b in (default, *BACKENDS.values()) if f"{_DEVICE}={device}" in b.device_flags]
    return chosen[0] if chosen else default
