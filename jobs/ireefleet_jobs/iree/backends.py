"""The kinds of device: how to compile for each, and which devices can run the code."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.devices import nvidia
from ireefleet_jobs.devices.inventory import CodeTarget, Device, KnownArch
from ireefleet_jobs.iree.flags import layer, name_of, value_of

_KEEP_F64 = "--iree-input-demote-f64-to-f32=false"
_DEVICE = "--iree-hal-target-device"
_BACKENDS = "--iree-hal-target-backends"
_LOCAL_BACKENDS = "--iree-hal-local-target-device-backends"


class Backend:
    """One kind of device. A new kind is a subclass and a line in `BACKENDS`."""

    kind: str
    compiler_name: str
    """IREE's name for it in `--iree-hal-target-backends` and in a module."""
    driver = "local-task"
    """IREE's runtime's name for it."""
    device_flags: tuple[str, ...]
    fixed_flags: tuple[str, ...] = ()
    arch_flag = ""
    is_gpu = True
    baseline = ""
    """What to compile for when no architecture is given and nothing is to run."""

    usual_archs = ".*"
    """IREE may crash on an architecture that it does not know, without naming it."""

    def stated_arch(self, arch: str | None, flags: Sequence[str]) -> str | None:
        """The architecture that a target and its flags ask for; None leaves it to the device."""
        stated = value_of(flags, self.arch_flag) or arch
        return None if stated == "host" else stated

    def arch_for(self, device: Device) -> str:
        """What to compile for when no architecture is given and the code is to run there."""
        return self.baseline

    def candidates(self, arch: str, *, is_devices: bool) -> tuple[str, ...]:
        """The architectures that would serve for `arch`, best first, to ask a compiler about.

        Empty where there is nothing to ask. `is_devices` says that a device gave the architecture.
        """
        return ()

    def driver_flags(self, code: CodeTarget, device: Device) -> list[str]:
        """What to add so that the device's driver can load code which would else be like this."""
        return []

    def workarounds(self, arch: str) -> tuple[str, ...]:
        """Flags that avoid a fault of the architecture's drivers. Older compilers may lack them."""
        return ()

    def family(self, device: Device) -> str:
        """What `each-arch` tells devices apart by."""
        return device.arch

    def arch_flags(self, arch: str, device: Device | None, flags: Sequence[str]) -> list[str]:
        """The flags that aim at `arch`. `device` is given when the architecture came from it."""
        return [f"{self.arch_flag}={arch}"] if self.arch_flag else []

    def machine_of(self, arch: str) -> str:
        """The instruction set that an architecture's name gives away, if it is not the usual."""
        return ""

    def lacks(self, device: Device, code: CodeTarget) -> str:
        """Why a device of this kind cannot run the code; empty if it can."""
        return ""


class Cpu(Backend):
    kind = "cpu"
    is_gpu = False
    compiler_name = "llvm-cpu"
    device_flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
    )
    fixed_flags = (_KEEP_F64,)
    arch_flag = "--iree-llvmcpu-target-cpu"
    baseline = "generic"

    FEATURES = "--iree-llvmcpu-target-cpu-features"
    TRIPLE = "--iree-llvmcpu-target-triple"
    _MACHINES = (
        ("aarch64", r"aarch64|arm64|neoverse|cortex|apple|ampere|grace"),
        ("riscv64", r"riscv64|sifive|spacemit"),
    )
    _GENERIC = r"generic|x86_64|amd64|aarch64|arm64|riscv64"
    # Named CPUs imply these, hypervisors hide them, and no compiled kernel uses them.
    _SYSTEM_FEATURES = frozenset({
        "cldemote", "clflushopt", "clwb", "clzero", "enqcmd", "fsgsbase", "hreset", "invpcid", "kl",
        "movdir64b", "movdiri", "mwaitx", "pconfig", "pku", "ptwrite", "rdpid", "rdpru", "rdrnd",
        "rdseed", "serialize", "sgx", "shstk", "tsxldtrk", "uintr", "waitpkg", "wbnoinvd", "widekl",
        "xsavec", "xsaveopt", "xsaves", "reserve-x18", "perfmon", "ras", "spe", "ssbs",
    })  # fmt: skip

    def stated_arch(self, arch: str | None, flags: Sequence[str]) -> str | None:
        features, triple = value_of(flags, self.FEATURES), value_of(flags, self.TRIPLE)
        if features == "host" or (value_of(flags, self.arch_flag) or arch) == "host":
            return None
        return super().stated_arch(arch, flags) or triple or ("generic" if features else None)

    def arch_for(self, device: Device) -> str:
        return device.arch

    def arch_flags(self, arch: str, device: Device | None, flags: Sequence[str]) -> list[str]:
        is_triple = re.match(r"(x86_64|aarch64|arm\w*|riscv\d+|wasm\d+)-", arch)
        machine = self.machine_of(arch) or "x86_64"
        features = "+m,+a,+f,+d,+c" if machine == "riscv64" else ""
        if device:
            # A name alone would promise features that a virtual machine may have switched off.
            machine, features = device.facts["machine"], device.facts["feature_changes"]
        if (stated := value_of(flags, self.FEATURES)) and stated != "host":
            features = f"{features},{stated}".lstrip(",")
        triple = value_of(flags, self.TRIPLE) or (arch if is_triple else f"{machine}-linux-gnu")
        cpu = "generic" if is_triple or re.fullmatch(self._GENERIC, arch) else arch
        return [
            f"{self.TRIPLE}={triple}",
            f"{self.arch_flag}={cpu}",
            *([f"{self.FEATURES}={features}"] if features else []),
        ]

    def machine_of(self, arch: str) -> str:
        return next((m for m, names in self._MACHINES if re.match(names, arch)), "")

    def lacks(self, device: Device, code: CodeTarget) -> str:
        if why := device.facts.get("unreached"):
            return f"cannot be used ({why.removesuffix('.')})"
        if code.machine not in ("", device.facts["machine"]):
            return f"is {device.facts['machine']}"
        missing = set(code.features) - device.features - self._SYSTEM_FEATURES
        if device.absent_features is not None:
            missing &= device.absent_features
        elif missing and device.is_attached:
            return "has no iree-cpuinfo in its `tools`, so it takes only code for a generic CPU"
        return f"lacks {', '.join(sorted(missing))}" if missing else ""


class Vmvx(Backend):
    kind = compiler_name = baseline = "vmvx"
    is_gpu = False
    device_flags = (
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=vmvx",
    )


class Cuda(Backend):
    kind = compiler_name = driver = "cuda"
    device_flags = ("--iree-hal-target-device=cuda",)
    fixed_flags = (_KEEP_F64,)
    arch_flag = "--iree-cuda-target"
    baseline = "sm_60"
    usual_archs = r"sm_\d{2,3}[af]?|a100|rtx\d{4}(ti)?|pascal|volta|turing|ampere|ada"

    FEATURES = "--iree-cuda-target-features"

    def arch_for(self, device: Device) -> str:
        return device.arch

    def candidates(self, arch: str, *, is_devices: bool) -> tuple[str, ...]:
        return nvidia.with_older(arch)

    def driver_flags(self, code: CodeTarget, device: Device) -> list[str]:
        newest = nvidia.newest_ptx(device)
        return [f"{self.FEATURES}=+ptx{newest}"] if newest and newest < nvidia.ptx_of(code) else []

    def lacks(self, device: Device, code: CodeTarget) -> str:
        if not nvidia.runs_on(code.arch, device.arch):
            return f"is {device.arch}"
        if flags := self.driver_flags(code, device):
            return (
                f"has a driver for CUDA {device.facts['cuda_version']}, which does not load the "
                f"module's {nvidia.show_ptx(nvidia.ptx_of(code))} (compile with {flags[0]})"
            )
        return ""


class Vulkan(Backend):
    kind = driver = "vulkan"
    compiler_name = "vulkan-spirv"
    device_flags = ("--iree-hal-target-device=vulkan",)
    arch_flag = "--iree-vulkan-target"
    baseline = "vp_android_baseline_2022"
    usual_archs = r"vp_\w+|[rc]dna\d|gfx\w{3,4}|sm_\d{2,3}|valhall\d?|adreno|turing|ampere|ada"

    BUFFER_ADDRESSES = "--iree-vulkan-dispatch-abi=bda"
    _VENDORS = (
        ("nvidia", r"sm_|pascal|volta|turing|ampere|ada|rtx|a100"),
        ("amd", r"gfx|[rc]dna"),
        ("arm", r"valhall|mali"),
        ("qualcomm", r"adreno"),
    )

    def arch_for(self, device: Device) -> str:
        # A card of NVIDIA's needs its workaround even if its model is unknown.
        oldest = Cuda.baseline if device.facts.get("vendor") == "nvidia" else self.baseline
        return device.facts.get("vulkan_target", oldest)

    def candidates(self, arch: str, *, is_devices: bool) -> tuple[str, ...]:
        if is_devices and arch != self.baseline:
            return (*nvidia.with_older(arch), self.baseline)
        return nvidia.with_older(arch) if self._vendor_of(arch) == "nvidia" else ()

    def workarounds(self, arch: str) -> tuple[str, ...]:
        # With descriptors, IREE marks a kernel's inputs as NonWritable. NVIDIA's driver then gets
        # stale values from an output that the kernel reads back, as sums and convolutions do.
        return (self.BUFFER_ADDRESSES,) if self._vendor_of(arch) == "nvidia" else ()

    def _vendor_of(self, arch: str) -> str | None:
        return next((vendor for vendor, archs in self._VENDORS if re.match(archs, arch)), None)

    def family(self, device: Device) -> str:
        return device.name  # Each driver compiles the code again, in a way of its own.

    def lacks(self, device: Device, code: CodeTarget) -> str:
        vendor = self._vendor_of(code.arch)
        if vendor and vendor != device.facts.get("vendor"):
            return f"is no {vendor} GPU"
        own = device.facts.get("vulkan_target", "")
        needed, has = (re.fullmatch(r"(sm_|rdna)(\d+)", each) for each in (code.arch, own))
        return f"is {own}" if needed and has and int(has[2]) < int(needed[2]) else ""


class Rocm(Backend):
    kind = compiler_name = "rocm"
    driver = "hip"
    device_flags = ("--iree-hal-target-device=hip",)
    fixed_flags = (_KEEP_F64,)
    arch_flag = "--iree-rocm-target"
    baseline = "gfx942"
    usual_archs = r"gfx\w{3,4}|[rc]dna\d|mi\d{3}x?"

    def arch_for(self, device: Device) -> str:
        return device.arch

    def lacks(self, device: Device, code: CodeTarget) -> str:
        return f"is {device.arch}" if code.arch not in ("", device.arch) else ""


class Metal(Backend):
    kind = driver = "metal"
    compiler_name = "metal-spirv"
    device_flags = ("--iree-hal-target-device=metal",)
    fixed_flags = ("--iree-metal-compile-to-metallib=false",)  # That step needs Apple's tools.
    baseline = "apple"


BACKENDS = {backend.kind: backend for backend in (Cpu(), Vmvx(), Cuda(), Vulkan(), Rocm(), Metal())}
BY_COMPILER_NAME = {backend.compiler_name: backend for backend in BACKENDS.values()}
GENERATING_ON_A_CPU = (
    "--iree-opt-level=O2",
    # O2 would fold the transpose after each tiled product into it, which triples a prefill's time.
    "--iree-global-opt-propagate-transposes=false",
    # A layer norm over a chunk of a prompt needs more than the default 32 KiB.
    "--iree-llvmcpu-stack-allocation-limit=131072",
)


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
    def is_ours_to_tune(self) -> bool:
        """Whether a generating module is arranged for a CPU, and gets our flags for that."""
        return self.backend.kind == Cpu.kind and not self.stock

    @property
    def has_unusual_arch(self) -> bool:
        return self.arch is not None and not re.fullmatch(self.backend.usual_archs, self.arch)

    def arch_on(self, device: Device | None) -> str:
        if self.arch or not device:
            return self.arch or self.backend.baseline
        return self.backend.arch_for(device)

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
        self, device: Device | None, known: KnownArch | None = None, workarounds: Sequence[str] = ()
    ) -> tuple[str, ...]:
        """Ours, then the user's, with `host` resolved to the device that will run the code.

        `known` is the first of the candidates that the compiler knows, and `workarounds` are
        those of the backend's that it has.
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
        return layer([*choice, *aimed, *for_driver, *workarounds, *backend.fixed_flags], theirs)


def _names_the_host(flags: Sequence[str]) -> bool:
    return any(flag.endswith(("-cpu=host", "-features=host")) for flag in flags)


def _backend_in(flags: Sequence[str], default: Backend) -> Backend:
    device = value_of(flags, _DEVICE)
    if named := value_of(flags, _BACKENDS) or value_of(flags, _LOCAL_BACKENDS):
        return BY_COMPILER_NAME.get(named.split(",")[0], default)
    chosen = [b for b in (default, *BACKENDS.values()) if f"{_DEVICE}={device}" in b.device_flags]
    return chosen[0] if chosen else default
