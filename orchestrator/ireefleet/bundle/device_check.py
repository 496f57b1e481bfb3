"""One file that checks the devices of a machine which has only numpy and IREE's runtime."""

import json
import zipfile
from importlib import resources
from pathlib import Path

from ireefleet.base.saving import ARCHIVE_COMMENT, replacing_archive
from ireefleet.bundle.known_good import compile_suite
from ireefleet_workers.base.software import installed_toolchain

_ROCM = ("gfx908", "gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1201")
_TARGETS: dict[str, dict[str, tuple[str, str | None]]] = {
    "local-task": {machine: ("cpu", machine) for machine in ("x86_64", "aarch64")},
    "vulkan": {"any": ("vulkan", None)},
    "cuda": {"any": ("cuda", None)},  # The driver compiles this PTX for any later GPU.
    "hip": {arch: ("rocm", arch) for arch in _ROCM},
}
_MAIN = "from ireefleet_workers.known_good.bare import main\n\nmain()\n"


def write_device_check(path: Path) -> None:
    """A zip that Python runs: the runner, and the known-good suite compiled for every driver."""
    workers = resources.files("ireefleet_workers")
    with (
        replacing_archive(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as bundle,
    ):
        bundle.comment = ARCHIVE_COMMENT
        bundle.writestr("__main__.py", _MAIN)
        bundle.writestr("ireefleet_workers/__init__.py", "")
        for package in ("runner", "known_good"):
            for source in (workers / package).iterdir():
                if source.name.endswith(".py"):
                    bundle.writestr(
                        f"ireefleet_workers/{package}/{source.name}", source.read_bytes()
                    )
        modules = {
            driver: {key: f"{driver}.{key}.vmfb" for key in each}
            for driver, each in _TARGETS.items()
        }
        for driver, names in modules.items():
            for key, name in names.items():
                bundle.writestr(name, compile_suite(*_TARGETS[driver][key]))
        manifest = {"toolchain": installed_toolchain().version, "modules": modules}
        bundle.writestr("manifest.json", json.dumps(manifest))
