"""The compiler's plugins that a compile can do without.

Each one that is loaded adds its rewrite patterns to many passes, whether or not the program has any
of its operations. Without them, a small compile takes a tenth less time.
"""

from collections.abc import Sequence

_CHECKED_RELEASE = "3.14."
"""On which `benchmarks/suite.py` finds no module and no diagnostic changed by this."""
_SIGNS_OF_USE = {
    "hal_target_cuda": (b"cuda", b"nvvm", b"nvgpu"),
    "hal_target_rocm": (b"rocm", b"hip", b"amdgpu", b"rocdl"),
    "hal_target_metal_spirv": (b"metal", b"spirv"),
    "hal_target_vulkan_spirv": (b"vulkan", b"spirv"),
    "input_stablehlo": (b"hlo", b"xla"),
    "input_torch": (b"torch", b"onnx", b"tm_tensor"),
    "input_tosa": (b"tosa",),
}
_SIGNS_OF_ANYTHING = (b"plugin", b"pipeline", b"hal.executable", b"iree_gpu", b"iree_codegen")


def flags_without_unused_plugins(release: str, source: bytes, flags: Sequence[str]) -> list[str]:
    """A plugin stays if the source or a flag so much as mentions it. Bytecode has names too."""
    text = source + " ".join(flags).encode()
    if not release.startswith(_CHECKED_RELEASE) or any(sign in text for sign in _SIGNS_OF_ANYTHING):
        return []
    return [
        f"--iree-plugin=-{plugin}"
        for plugin, signs in _SIGNS_OF_USE.items()
        if not any(sign in text for sign in signs)
    ]
