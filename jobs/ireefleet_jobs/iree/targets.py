"""From a target, its flags and a device to the compiler's command line."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.devices.inventory import Device, KnownArch
from ireefleet_jobs.iree.backends import BACKENDS, BY_COMPILER_NAME, Backend
from ireefleet_jobs.iree.flags import layer, name_of, value_of

_DEVICE = "--iree-hal-target-device"
_BACKENDS = "--iree-hal-target-backends"
_LOCAL_BACKENDS = "--iree-hal-local-target-device-backends"


@dataclass(frozen=True)
class CompileTarget:
    """What a target comes to once the user's flags have had their say."""

    backend: Backend
    arch: str | None
    """None until a device is chosen."""
    flags: tuple[str, ...]
    stock: bool = False
    """We add no flags, except to say what `host` is."""
    is_host: bool = False
    """It asks for the device's own architecture in so many words."""

    @staticmethod
    def of(
        kind: str, arch: str | None, flags: Sequence[str], *, stock: bool = False
    ) -> "CompileTarget":
        backend = _backend_in(flags, BACKENDS[kind])
        arch = arch if backend.kind == kind else None
        stated = backend.stated_arch(arch, flags)
        if stock and not stated and not _names_the_host(flags):
            stated = backend.baseline
        is_host = "host" in (arch, value_of(flags, backend.arch_flag)) or _names_the_host(flags)
        return CompileTarget(backend, stated, tuple(flags), stock, is_host and not stated)

    @property
    def has_unusual_arch(self) -> bool:
        return self.arch is not None and not re.fullmatch(self.backend.usual_archs, self.arch)

    def arch_on(self, device: Device | None) -> str:
        if self.arch or not device:
            return self.arch or self.backend.baseline
        return self.backend.arch_for(device, is_host=self.is_host)

    @property
    def has_own_arch_flag(self) -> bool:
        return value_of(self.flags, self.backend.arch_flag) not in (None, "host")

    def candidates(self, device: Device | None) -> tuple[str, ...]:
        """The architectures to ask the compiler about, best first. A user's flag allows one."""
        if self.stock or not (self.arch or device):
            return ()
        candidates = self.backend.candidates(self.arch_on(device), is_devices=not self.arch)
        return candidates[:1] if self.has_own_arch_flag else candidates

    def compiler_flags(
        self, device: Device | None, known: KnownArch | None = None
    ) -> tuple[str, ...]:
        """Ours, then the user's, with `host` resolved to the device that will run the code.

        `known` is the first of the candidates that the compiler knows.
        """
        backend = self.backend
        if self.stock and not _names_the_host(self.flags):
            return self.flags
        arch = known.name if known else self.arch_on(device)
        aimed = backend.arch_flags(arch, None if self.arch else device, self.flags)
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
        for_driver = backend.driver_flags(known.code, device) if known and device else []
        return layer([*choice, *aimed, *for_driver, *backend.fixed_flags], theirs)


def _names_the_host(flags: Sequence[str]) -> bool:
    return any(flag.endswith(("-cpu=host", "-features=host")) for flag in flags)


def _backend_in(flags: Sequence[str], default: Backend) -> Backend:
    device = value_of(flags, _DEVICE)
    if named := value_of(flags, _BACKENDS) or value_of(flags, _LOCAL_BACKENDS):
        return BY_COMPILER_NAME.get(named.split(",")[0], default)
    chosen = [b for b in (default, *BACKENDS.values()) if f"{_DEVICE}={device}" in b.device_flags]
    return chosen[0] if chosen else default
