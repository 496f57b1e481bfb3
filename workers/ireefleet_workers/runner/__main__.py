"""The parent of runners. It has loaded the runtime but opened no device, so forking it is safe."""

import os
import signal
import socket
import sys

from ireefleet_workers.runner import drivers, execute, timing, wire

_STOPWATCH = timing.Stopwatch()
HANDLERS: dict[str, wire.Handler] = {
    "run": execute.run,
    "prepare": _STOPWATCH.prepare,
    "sample": _STOPWATCH.sample,
    "devices": drivers.list_devices,
}


def main(control: socket.socket) -> None:
    """`fork` comes with a channel and a log, and is answered with a pid; a pid with its status."""
    runners: set[int] = set()
    try:
        while (message := socket.recv_fds(control, 32, 2))[0]:
            if message[0] == b"fork":
                runners.add(answer := _fork(control, *message[1]))
            else:
                runners.remove(pid := int(message[0]))
                answer = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            control.send(str(answer).encode())
    finally:  # However the node ended, a spinning module must not outlive it.
        for pid in runners:
            os.kill(pid, signal.SIGKILL)


def _fork(control: socket.socket, channel: int, log: int) -> int:
    if pid := os.fork():
        os.close(channel)
        os.close(log)
        return pid
    try:
        control.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        wire.serve(socket.socket(fileno=channel), HANDLERS)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
