"""The Python packages that a bundle brings along, since its machine may have none."""

import os
import re
import subprocess
import sys
import zipfile
from collections.abc import Iterable, Iterator
from importlib import metadata, resources
from pathlib import Path

from ireefleet_jobs.base.errors import RequestError, UnavailableError

PYTHONS = ("3.11", "3.12", "3.13", "3.14")
THIS_PYTHON = "{}.{}".format(*sys.version_info)

_OURS = ("ireefleet", "ireefleet_workers", "ireefleet_jobs")
_FOR_ANY_PYTHON = (
    *("annotated-types", "jinja2", "landlockpy", "markupsafe", "nvidia-ml-py", "packaging"),
    *("platformdirs", "pydantic", "rich", "sqlalchemy", "typing-extensions", "typing-inspection"),
    "tomli",
)
"""Those that have compiled parts also work without them."""
_FOR_ONE_PYTHON = ("iree-base-runtime", "ml-dtypes", "numpy", "psutil", "pydantic-core")
_UNUSED = re.compile(
    r"^\.\./|\.data/|(^|/)(tests?|testing|__pycache__)/|\.(pyi|pyx|pxd|h|a)$|_tests\.|/_simd\."
    r"|^numpy/f2py/|^pydantic/v1/|^sqlalchemy/dialects/(mssql|mysql|oracle)/"
    r"|\.dist-info/(RECORD|INSTALLER|REQUESTED|WHEEL|sboms/)"
    r"|^iree/(?!_runtime_libs/(__init__\.py|_runtime\.|iree-cpuinfo))"
)
_OLDEST_GLIBC, _NEWEST_GLIBC = 17, 28

Member = tuple[str, bytes]
"""A file's path below the folder that is put on Python's path, and its content."""


def python_version(text: str) -> str:
    if not (match := re.fullmatch(r"\s*(?:python)?(\d\.\d+)(\.\d+)?\s*", text)) or (
        match[1] not in (*PYTHONS, THIS_PYTHON)
    ):
        raise RequestError(f"{text!r} is no Python for a bundle. Take one of {', '.join(PYTHONS)}.")
    return match[1]


def for_any_python() -> Iterator[Member]:
    for package in _OURS:
        root = Path(str(resources.files(package)))
        paths = (path for path in sorted(root.rglob("*")) if path.is_file())
        yield from _read((str(path.relative_to(root.parent)), path) for path in paths)
    version = metadata.version("ireefleet")
    yield (
        f"ireefleet-{version}.dist-info/METADATA",
        f"Name: ireefleet\nVersion: {version}\n".encode(),
    )
    for name in _FOR_ANY_PYTHON:
        yield from (member for member in _installed(name) if not member[0].endswith(".so"))


def for_one_python(version: str, scratch: Path) -> Iterator[Member]:
    """Yield the packages for one Python, in the releases that are installed here."""
    if version == THIS_PYTHON:
        for name in _FOR_ONE_PYTHON:
            yield from _installed(name)
        return
    for path in _download(version, scratch / version):
        with zipfile.ZipFile(path) as wheel:
            names = (n for n in wheel.namelist() if not (n.endswith("/") or _UNUSED.search(n)))
            yield from ((name, wheel.read(name)) for name in names)


def _installed(name: str) -> Iterator[Member]:
    return _read((str(file), Path(file.locate())) for file in metadata.files(name) or ())


def _read(files: Iterable[tuple[str, Path]]) -> Iterator[Member]:
    return ((name, path.read_bytes()) for name, path in files if not _UNUSED.search(name))


def _download(version: str, folder: Path) -> list[Path]:
    machine = os.uname().machine
    tags = [f"manylinux_2_{n}_{machine}" for n in range(_NEWEST_GLIBC, _OLDEST_GLIBC - 1, -1)]
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *(f"--dest={folder}", f"--python-version={version}"),
        *(f"--platform={tag}" for tag in (*tags, f"manylinux2014_{machine}")),
        *(f"{name}=={metadata.version(name)}" for name in _FOR_ONE_PYTHON),
    ]
    fetched = subprocess.run(command, capture_output=True, text=True, check=False)
    if fetched.returncode:
        said = fetched.stderr.strip().rpartition("\n")[2].rstrip(".")
        raise UnavailableError(
            f"pip cannot fetch the packages for Python {version}: {said}. Name the Pythons to "
            f"bundle for with --python; {THIS_PYTHON} needs no download."
        )
    return sorted(folder.glob("*.whl"))
