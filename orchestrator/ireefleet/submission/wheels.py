"""Whether some wheels, or the files of a build, make a toolchain."""

import re
import zipfile

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from ireefleet.submission.builds import check_build
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.iree.toolchains import Toolchain, is_release
from ireefleet_jobs.tensors.sources import Opener
from ireefleet_workers.base.software import COMPILER, RUNTIME

_PARTS = {"compiler": COMPILER, "runtime": f"{RUNTIME}/iree-dump-module"}


def check_toolchain(toolchain: Toolchain, open: Opener) -> None:
    if is_release(toolchain.name) or not re.fullmatch(
        r"[A-Za-z][\w.+-]{0,63}", toolchain.name, re.ASCII
    ):
        raise RequestError(
            "A toolchain's name must be one word that is no version, such as my-branch."
        )
    if toolchain.build and toolchain.wheels:
        raise RequestError("A toolchain is made of wheels or of a build folder. Give one kind.")
    if toolchain.build:
        check_build(toolchain.build)
        return
    members = set()
    for name, digest in toolchain.wheels.items():
        if not _is_wheel_name(name):
            raise RequestError(
                f"{name!r} is not a wheel's name. Keep the one that its build gave it."
            )
        try:
            with open(digest) as file, zipfile.ZipFile(file) as wheel:
                members |= set(wheel.namelist())
        except zipfile.BadZipFile:
            raise RequestError(f"{name} is not a whole wheel. Build it again.") from None
    for part, path in _PARTS.items():
        if path not in members:
            raise RequestError(
                f"None of the wheels holds IREE's {part}. Add its iree_base_{part} wheel."
            )


def _is_wheel_name(name: str) -> bool:
    """`packaging` takes any text as a tag, but a node makes a file of this name."""
    try:
        parse_wheel_filename(name)
    except InvalidWheelFilename:
        return False
    return "/" not in name and name.isascii() and name.isprintable()
