"""The parent of warm children: `python -m ireefleet_workers.children.fork_server FD [MODULE ARG…]`.

It loads a runtime or a framework once, and then only forks, so nothing that a job did is ever in
it. Each child confines itself before it loads or reads anything of a job's. It needs no more than
a runner does, and Landlock's binding.
"""

import ctypes
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ireefleet_workers.children.confinement import Confinement

_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1
_LONGEST_MESSAGE = 1 << 17
NOT_STARTED = 97
"""The exit status of a child that never got as far as a request."""


def main(control: socket.socket, preloaded: Sequence[str]) -> None:
    """A child's settings come with a channel and a log, and are answered with its pid. A pid is
    answered with its exit status."""
    gc.disable()  # Searching for garbage would take a quarter of a framework's time to load.
    if preloaded:
        with suppress(Exception):  # Each child meets it again, and says so to its task.
            importlib.import_module(preloaded[0]).preload(*preloaded[1:])
    else:
        importlib.import_module("numpy")  # It serves every other toolchain.
    gc.freeze()
    gc.enable()
    while True:
        message, fds, *_ = socket.recv_fds(control, _LONGEST_MESSAGE, 2)
        if not message:
            return
        if fds:
            answer = _fork(control, json.loads(message), *fds)
        else:
            answer = os.waitstatus_to_exitcode(os.waitpid(int(message), 0)[1])
        control.send(str(answer).encode())


def _fork(control: socket.socket, settings: dict[str, Any], channel: int, log: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(log)
        return pid
    status = NOT_STARTED
    try:
        control.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        _settle_in(settings)
        module, *arguments = settings["serves"]
        serve = importlib.import_module(module).serve
        status = 1
        serve(socket.socket(fileno=channel), *arguments)
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _settle_in(settings: dict[str, Any]) -> None:
    os.setpgid(0, 0)  # The kernel hangs up on an orphaned group that has a stopped member.
    os.environ.update(settings["environment"])
    tempfile.tempdir = None
    if settings["confinement"]:
        Confinement(**settings["confinement"]).enforce(with_own_proc=True)
    # However the node ends, a child that spins or is stopped must not outlive it.
    _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if settings["python_path"]:
        sys.path.insert(0, settings["python_path"])


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    os._exit(0)  # A framework takes a second to tear itself down.
