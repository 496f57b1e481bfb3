"""The `__main__` of a bundle that carries a job: unpack what this Python needs, and run it.

It must start on any Python 3, if only to say that it needs another, so it is in the old syntax.
"""

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

INDEX = "index.json"
"""Names the member that holds each file. Pythons share most files, which are stored once."""
ANY_PYTHON = "any"
_CANNOT_RUN, _INTERRUPTED = 3, 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main() -> int:
    for number in _SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        with zipfile.ZipFile(sys.argv[0]) as bundle:
            index = json.loads(bundle.read(INDEX).decode())
            python = ".".join(platform.python_version_tuple()[:2])
            if index["machine"] != platform.machine():
                return _refuse(
                    "It is for " + index["machine"] + ". Make it on a machine like this."
                )
            if python not in index["files"]:
                has = ", ".join(sorted(set(index["files"]) - {ANY_PYTHON}))
                return _refuse("It needs Python " + has + ", and this is " + python + ".")
            with tempfile.TemporaryDirectory(prefix="bundle-") as folder:
                for files in (index["files"][ANY_PYTHON], index["files"][python]):
                    for name, member in files.items():
                        _unpack(bundle, member, Path(folder, name))
                return _run(Path(folder))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (zipfile.BadZipFile, KeyError, EOFError) as error:
        return _refuse("It is damaged (" + str(error) + "). Copy it again.")
    except OSError as error:
        return _refuse(str(error) + ". Set TMPDIR to a folder that has room and allows programs.")


def _unpack(bundle: zipfile.ZipFile, member: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with bundle.open(member) as source, path.open("wb") as file:
        shutil.copyfileobj(source, file)
    path.chmod(0o700)


def _run(folder: Path) -> int:
    if os.statvfs(str(folder)).f_flag & os.ST_NOEXEC:
        raise OSError(str(folder.parent) + " is mounted noexec")
    if os.pathsep in str(folder):
        raise OSError("Python cannot import from a path with a colon, like " + str(folder.parent))
    environment = dict(os.environ, PYTHONPATH=str(folder / "site"), PYTHONNOUSERSITE="1")
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-P", "-m", "ireefleet.bundle.running", str(folder), *sys.argv]
    # In a session of its own, so that Ctrl-C reaches no runner and is taken for no crash.
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    try:
        status = process.wait()
    except KeyboardInterrupt:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        process.terminate()
        process.wait()
        raise
    return status if status >= 0 else _refuse("Its program died by signal " + str(-status) + ".")


def _refuse(reason: str) -> int:
    sys.stderr.write("error: This bundle cannot run here. " + reason + "\n")
    return _CANNOT_RUN


if __name__ == "__main__":
    sys.exit(main())
