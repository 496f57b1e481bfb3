"""The parent of runners. It has loaded the runtime but opened no device, so forking it is safe."""

import ctypes
import os
import signal
import socket
import sys

from ireefleet_workers.runner import drivers, execute, timing, wire

_LIBC, _PR_SET_PDEATHSIG = ctypes.CDLL(None), 1
_STOPWATCH = timing.Stopwatch()
HANDLERS: dict[str, wire.Handler] = {
    "run": execute.run,
    "prepare": _STOPWATCH.prepare,
    "sample": _STOPWATCH.sample,
    "devices": drivers.list_devices,
}


def main(control: socket.socket) -> None:
    """`fork` comes with a channel and a log, and is answered with a pid; a pid with its status."""
    while (message := socket.recv_fds(control, 32, 2))[0]:
        if message[0] == b"fork":
            answer = _fork(control, *message[1])
        else:
            answer = os.waitstatus_to_exitcode(os.waitpid(int(message[0]), 0)[1])
        control.send(str(answer).encode())


def _fork(control: socket.socket, channel: int, log: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(log)
        return pid
    try:
        # However the node ends, a runner that spins or is stopped must not outlive it.
        _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)  # The kernel hangs up on an orphaned group that has a stopped member.
        control.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        wire.serve(socket.socket(fileno=channel), HANDLERS)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
