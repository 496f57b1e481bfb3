"""The kinds of device: how to compile for each, and which devices can run the outcome."""

import re
from collections.abc import Sequence

from ireefleet_jobs.devices import Code, Device
from ireefleet_jobs.flags import value_of

_KEEP_F64 = "--iree-input-demote-f64-to-f32=false"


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
        return self.baseline

    def family(self, device: Device) -> str:
        """What `each-arch` tells devices apart by."""
        return device.arch

    def arch_flags(self, arch: str, device: Device | None, flags: Sequence[str]) -> list[str]:
        """The flags that aim at `arch`. `device` is given when the architecture came from it."""
        return [f"{self.arch_flag}={arch}"] if self.arch_flag else []

    def lacks(self, device: Device, code: Code) -> str:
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
        machine = next((m for m, names in self._MACHINES if re.match(names, arch)), "x86_64")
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

    def lacks(self, device: Device, code: Code) -> str:
        if code.machine not in ("", device.facts["machine"]):
            return f"is {device.facts['machine']}"
        missing = sorted(set(code.features) - device.features - self._SYSTEM_FEATURES)
        return f"lacks {', '.join(missing)}" if missing else ""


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
    usual_archs = r"sm_\d{2,3}|a100|rtx\d{4}(ti)?|pascal|volta|turing|ampere|ada"

    # A module holds PTX, which any newer GPU can run. That serves those that IREE does not know,
    # such as sm_90 and sm_100.
    _KNOWN = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 120, 121)

    def arch_for(self, device: Device) -> str:
        return device.arch

    def arch_flags(self, arch: str, device: Device | None, flags: Sequence[str]) -> list[str]:
        known = [level for level in self._KNOWN if level <= self._level(arch)]
        return super().arch_flags(f"sm_{known[-1]}" if known else arch, device, flags)

    def lacks(self, device: Device, code: Code) -> str:
        return f"is {device.arch}" if self._level(device.arch) < self._level(code.arch) else ""

    @staticmethod
    def _level(arch: str) -> int:
        match = re.fullmatch(r"sm_(\d+)", arch)
        return int(match[1]) if match else 0


class Vulkan(Backend):
    kind = driver = "vulkan"
    compiler_name = "vulkan-spirv"
    device_flags = ("--iree-hal-target-device=vulkan",)
    arch_flag = "--iree-vulkan-target"
    baseline = "vp_android_baseline_2022"
    usual_archs = r"vp_\w+|[rc]dna\d|gfx\w{3,4}|sm_\d\d|valhall\d?|adreno|turing|ampere|ada"

    _VENDORS = (
        ("nvidia", r"sm_|pascal|volta|turing|ampere|ada|rtx"),
        ("amd", r"gfx|[rc]dna"),
        ("arm", r"valhall|mali"),
        ("qualcomm", r"adreno"),
    )

    def family(self, device: Device) -> str:
        return device.name  # All get the same code, which each driver compiles for itself.

    def lacks(self, device: Device, code: Code) -> str:
        vendor = next((v for v, archs in self._VENDORS if re.match(archs, code.arch)), None)
        return f"is no {vendor} GPU" if vendor and vendor != device.facts.get("vendor") else ""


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

    def lacks(self, device: Device, code: Code) -> str:
        return f"is {device.arch}" if code.arch not in ("", device.arch) else ""


class Metal(Backend):
    kind = driver = "metal"
    compiler_name = "metal-spirv"
    device_flags = ("--iree-hal-target-device=metal",)
    fixed_flags = ("--iree-metal-compile-to-metallib=false",)  # That step needs Apple's tools.
    baseline = "apple"


BACKENDS = {backend.kind: backend for backend in (Cpu(), Vmvx(), Cuda(), Vulkan(), Rocm(), Metal())}
BY_COMPILER_NAME = {backend.compiler_name: backend for backend in BACKENDS.values()}
