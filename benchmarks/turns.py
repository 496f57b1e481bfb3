"""Run commands in turns of a few seconds, the others stopped meanwhile, and time each.

A shared machine's speed drifts by a fifth and more within minutes. Run one after the other, two
long commands would mostly measure that.
"""

import subprocess
import tempfile
import time
from contextlib import suppress

import psutil
from services import suspend

ROUND = 5.0
"""Seconds in which each has one turn. It is short of every timeout in the fleet."""


class TimedCommand:
    def __init__(self, command, weight=1):
        """With weights like their times, all end together."""
        self.command, self.weight, self.seconds = [str(word) for word in command], weight, 0.0
        self._output, self._process, self._wakers = tempfile.TemporaryFile(), None, []  # noqa: SIM115

    @property
    def output(self):
        self._output.seek(0)
        return self._output.read()

    def take_turn(self, seconds):
        """Whether it has ended."""
        while self._wakers:
            self._wakers.pop()()
        start = time.monotonic()
        self._process = self._process or psutil.Popen(
            self.command, stdout=self._output, stderr=subprocess.DEVNULL
        )
        with suppress(psutil.TimeoutExpired):
            self._process.wait(seconds)
        self.seconds += time.monotonic() - start
        stopped = set()
        while self._process.is_running() and (running := self._running() - stopped):
            self._wakers.append(suspend(running))
            stopped |= running
        return not self._process.is_running()

    def _running(self):
        """Without those that the command has stopped itself, which must stay so."""
        found = set()
        for process in (self._process, *self._process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    found.add(process)
        return found


def in_turns(*commands):
    left = list(commands)
    while left:
        total = sum(each.weight for each in left)
        left = [each for each in left if not each.take_turn(ROUND * each.weight / total)]
