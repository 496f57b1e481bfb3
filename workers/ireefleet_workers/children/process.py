"""Starting and ending a child, and keeping what it prints."""

import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from ireefleet_jobs.base.text import printable
from ireefleet_workers.children import linux
from ireefleet_workers.children.confinement import Confinement

# A list of what may pass, since no list of secrets could be complete.
_INHERITED_NAMES = (
    *("PATH", "HOME", "USER", "LANG", "TMPDIR", "TZ", "LD_LIBRARY_PATH"),
    *("IREE_HIP_DYLIB_PATH", "ROCM_PATH", "GPU_DEVICE_ORDINAL"),
)
_INHERITED_PREFIXES = (
    *("LC_", "PYTHON", "XDG_", "OPENBLAS_", "SSL_CERT_"),
    *("VK_", "MESA_", "LP_", "RADV_", "CUDA_", "NVIDIA_", "__EGL_", "HIP_", "ROCR_", "HSA_"),
    "TF_ENABLE_",
)
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
_KEPT_PER_END = 32 << 10
_MOST_KEPT_ERRORS, _LONGEST_ERROR, _SCANNED_AT_ONCE = 50, 200, 1 << 20
_ERROR = re.compile(rb"error: [^\n]{0,%d}" % _LONGEST_ERROR)


class ToolExit(NamedTuple):
    status: int
    output: str
    seconds: float
    peak_memory: int
    """The kernel's high-water mark, as last seen."""


class ChildLog:
    """A child's standard output and error. It is in memory, so it can tell of a broken disk."""

    def __init__(self, fd: int | None = None) -> None:
        self._file = os.fdopen(linux.memfd_create("log") if fd is None else fd, "rb", buffering=0)
        self.fd = self._file.fileno()
        fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def take(self) -> str:
        """What was printed since the last call. Of much, the ends and the errors between them."""
        size = self.size()
        if size <= 2 * _KEPT_PER_END:
            data = os.pread(self.fd, size, 0)
        else:
            left_out = f"\n[{size - 2 * _KEPT_PER_END:,} bytes left out]".encode()
            gap = b"\n".join([left_out, *self._errors_between_the_ends(size), b""])
            ends = (os.pread(self.fd, _KEPT_PER_END, at) for at in (0, size - _KEPT_PER_END))
            data = gap.join(ends)
        if size:
            os.ftruncate(self.fd, 0)
        return printable(data.decode(errors="replace").replace("\r\n", "\n"))

    def close(self) -> None:
        self._file.close()

    def _errors_between_the_ends(self, size: int) -> list[bytes]:
        """The compiler follows each with pages of IR, and a late one may show whose fault it is."""
        found: dict[bytes, None] = {}
        for start in range(_KEPT_PER_END, size - _KEPT_PER_END, _SCANNED_AT_ONCE):
            piece = os.pread(self.fd, _SCANNED_AT_ONCE + _LONGEST_ERROR, start)
            found |= dict.fromkeys(_ERROR.findall(piece))
            if len(found) >= _MOST_KEPT_ERRORS:
                break
        return list(found)[:_MOST_KEPT_ERRORS]


def log_in(path: Path) -> str:
    """A file of ours, read as a child's log is."""
    with closing(ChildLog(os.open(path, os.O_RDWR))) as log:
        return log.take()


def child_environment() -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in _INHERITED_NAMES or name.startswith(_INHERITED_PREFIXES)
    }
    return inherited | {"PYTHONUNBUFFERED": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}


def start(
    command: Sequence[str],
    log: ChildLog,
    cwd: Path | None = None,
    fds: Sequence[int] = (),
    stdout: IO[bytes] | None = None,
    environment: Mapping[str, str] | None = None,
    confinement: Confinement | None = None,
) -> subprocess.Popen[bytes]:
    def spawn() -> subprocess.Popen[bytes]:
        if confinement:
            confinement.enforce()
        return subprocess.Popen(
            command,
            cwd=cwd or "/",
            env=child_environment() | dict(environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=stdout or log.fd,
            stderr=log.fd,
            pass_fds=fds,
        )

    if not confinement:
        return spawn()
    # A child inherits its thread's confinement. That spares a helper program and a full fork.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(spawn).result()


def start_python(
    module: str, log: ChildLog, *arguments: str, threads: int = 0
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run one of our modules, whose first argument is the other end of the returned socket."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments]
        environment = {"OPENBLAS_NUM_THREADS": "1"}  # Only frameworks multiply matrices with it.
        environment |= dict.fromkeys(_THREAD_COUNTS if threads else (), str(threads))
        return start(command, log, fds=[theirs.fileno()], environment=environment), ours


def kill_tree(pid: int) -> None:
    for each in (*_descendants(pid), pid):
        with suppress(OSError):
            os.kill(each, signal.SIGKILL)


def _descendants(pid: int) -> list[int]:
    """Most have none, which the kernel can say without a search through every process."""
    with suppress(OSError):
        listings = [(task / "children").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
        if not any(listings):
            return []
    with suppress(psutil.Error):
        return [process.pid for process in psutil.Process(pid).children(recursive=True)]
    return []
