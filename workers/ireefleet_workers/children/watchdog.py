"""Kill children that pass a limit, and say afterwards how each one ended."""

import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.units import show_duration, show_size
from ireefleet_workers.children.process import Log, kill_tree

MAX_LOG_BYTES = 256 << 20
_PERIOD = 0.02
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class TaskFailedError(Exception):
    """Ends a task with a failure as its answer."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def failed(outcome: Outcome, message: str, *, repeatable: bool = False) -> TaskFailedError:
    return TaskFailedError(Failure(outcome=outcome, message=message, repeatable=repeatable))


@dataclass(frozen=True)
class Allowance:
    """What one child may use for one request."""

    who: str
    """The subject of messages, such as "The compiler"."""
    seconds: float
    timeout_key: str
    memory: int
    aborted: threading.Event


@dataclass(eq=False)
class Watch:
    pid: int
    allowance: Allowance
    log: Log
    deadline: float
    breach: Failure | None = None
    peak_memory: int = 0

    def check(self) -> None:
        """Kill the child if it has passed a limit."""
        if not self.breach and (breach := self._find_breach()):
            self.breach = breach
            kill_tree(self.pid)

    def death(self, status: int) -> Failure:
        """What to say of a child that ended with this status and no answer."""
        if self.breach:
            return self.breach
        how = f"exited with status {status}"
        if status < 0:
            how = f"died by {signal.Signals(-status).name} ({signal.strsignal(-status)})"
        return Failure(
            outcome=Outcome.CRASH,
            message=f"{self.allowance.who} {how}.",
            from_outside=-status in _OUTSIDE_SIGNALS,
        )

    def _find_breach(self) -> Failure | None:
        allowed = self.allowance
        if allowed.aborted.is_set():
            return Failure(outcome=Outcome.CANCELLED, message="It was cancelled.")
        if self._memory() > allowed.memory:
            return Failure(
                outcome=Outcome.OUT_OF_MEMORY,
                message=f"{allowed.who} used more than {show_size(allowed.memory)} of memory. "
                "If it needs that much, raise `memory` under [limits].",
            )
        if time.monotonic() > self.deadline:
            return Failure(
                outcome=Outcome.TIMEOUT,
                message=f"{allowed.who} did not finish within {show_duration(allowed.seconds)}. "
                f"If it is only slow, raise `{allowed.timeout_key}` under [limits].",
            )
        if self.log.size() > MAX_LOG_BYTES:
            return Failure(
                outcome=Outcome.ERROR,
                message=f"{allowed.who} printed more than {show_size(MAX_LOG_BYTES)}. "
                "Remove what makes it print so much.",
            )
        return None

    def _memory(self) -> int:
        # Resident memory. A cap on address space would stop thread pools and GPU drivers,
        # which reserve far more than they use.
        with suppress(OSError):
            sizes = dict(
                re.findall(r"Vm(HWM|RSS):\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
            )
            self.peak_memory = max(self.peak_memory, int(sizes.get("HWM", 0)) << 10)
            return int(sizes.get("RSS", 0)) << 10
        return 0


class Watchdog:
    """One thread for all children, so that a task's own thread can simply block on its child."""

    def __init__(self) -> None:
        self._watches: set[Watch] = set()
        self._changed = threading.Condition()
        threading.Thread(target=self._patrol, name="watchdog", daemon=True).start()

    @contextmanager
    def watching(self, pid: int, allowance: Allowance, log: Log) -> Iterator[Watch]:
        """The child must not be reaped inside the block, or its pid could be another's."""
        watch = Watch(pid, allowance, log, time.monotonic() + allowance.seconds)
        with self._changed:
            self._watches.add(watch)
            self._changed.notify()
        try:
            yield watch
        finally:
            with self._changed:
                self._watches.remove(watch)

    def _patrol(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._watches)
                for watch in self._watches:
                    watch.check()
            time.sleep(_PERIOD)
