"""Kill children that pass a limit, and say afterwards how each one ended."""

import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.units import show_duration, show_size
from ireefleet_workers.children.process import ChildLog, kill_tree

MAX_LOG_BYTES = 256 << 20
_PERIOD = 0.02
_STALL = 0.5
"""A gap this long between two looks at a child means that the whole node stood still."""
_OWN_SIGNALS = (
    *(signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE),
    *(signal.SIGBUS, signal.SIGTRAP, signal.SIGSYS),
)
"""What a process gets for its own instructions. Any other signal was sent to it."""


class TaskFailedError(Exception):
    """Ends a task with a failure as its answer."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def failed(code: Fault, text: str, cause: str = "", advice: str = "") -> TaskFailedError:
    return TaskFailedError(Failure.of(code, text, cause, advice))


def death_of(who: str, status: int) -> Failure:
    """What to say of a process that ended with this status and no answer."""
    if status >= 0:
        cause = f"{who} exited with status N"
        return Failure.of(Fault.CRASH, f"{who} exited with status {status}.", cause)
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    how = f"{name} ({signal.strsignal(-status)})"
    if -status in _OWN_SIGNALS:
        return Failure.of(Fault.CRASH, f"{who} died by {how}.", cause=f"{who} died by {how}")
    return Failure.of(Fault.KILLED, f"{who} was killed by {how}.")


@dataclass(frozen=True)
class ChildLimits:
    """What one child may use for one request."""

    who: str
    """The subject of messages, such as "The compiler"."""
    seconds: float
    timeout_key: str
    """The limit that a job can raise. Empty for the fleet's own work."""
    memory: int
    aborted: threading.Event

    def out_of_memory(self) -> Failure:
        problem = f"{self.who} used more than {show_size(self.memory)} of memory."
        advice = "If it needs that much, raise `memory` under [limits]."
        return Failure.of(Fault.MEMORY_LIMIT, problem, advice=advice if self.timeout_key else "")

    def out_of_time(self, *, is_stopped: bool = False) -> Failure:
        problem = f"{self.who} did not finish within {show_duration(self.seconds)}."
        if is_stopped:
            return Failure.of(Fault.KILLED, f"{problem} A signal had stopped it.")
        advice = f"If it is only slow, raise `{self.timeout_key}` under [limits]."
        return Failure.of(Fault.TIME_LIMIT, problem, advice=advice if self.timeout_key else "")


@dataclass(eq=False)
class WatchedChild:
    pid: int
    child_limits: ChildLimits
    log: ChildLog
    on_breach: Callable[[], None]
    checked_at: float
    seconds: float = 0
    """How long it has had, without the time in which the node stood still."""
    breach: Failure | None = None
    peak_memory: int = 0

    def check(self) -> None:
        """Kill the child if it has passed a limit."""
        now = time.monotonic()
        self.seconds += min(now - self.checked_at, _STALL)
        self.checked_at = now
        if not self.breach and (breach := self._find_breach()):
            self.breach = breach
            kill_tree(self.pid)
            self.on_breach()

    def death(self, status: int) -> Failure:
        return self.breach or death_of(self.child_limits.who, status)

    def _find_breach(self) -> Failure | None:
        allowed = self.child_limits
        if allowed.aborted.is_set():
            return Failure.of(Fault.CANCELLED, "It was cancelled.")
        if self._memory() > allowed.memory:
            return allowed.out_of_memory()
        if self.seconds > allowed.seconds:
            return allowed.out_of_time(is_stopped=self._is_stopped())
        if self.log.size() > MAX_LOG_BYTES:
            return Failure.of(
                Fault.REFUSED,
                f"{allowed.who} printed more than {show_size(MAX_LOG_BYTES)}. "
                "Remove what makes it print so much.",
            )
        return None

    def _is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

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
    """Holds all children to their limits, so that a task's thread can simply block on its own."""

    def __init__(self) -> None:
        self._watches: set[WatchedChild] = set()
        self._changed, self._is_idle = threading.Condition(), True
        threading.Thread(target=self._patrol, name="watchdog", daemon=True).start()

    @contextmanager
    def watching(
        self,
        pid: int,
        child_limits: ChildLimits,
        log: ChildLog,
        on_breach: Callable[[], None] = lambda: None,
    ) -> Iterator[WatchedChild]:
        """The child must not be reaped inside the block, or its pid could be another's."""
        watch = WatchedChild(pid, child_limits, log, on_breach, time.monotonic())
        with self._changed:
            self._watches.add(watch)
            if self._is_idle:
                self._changed.notify()
        try:
            yield watch
        finally:
            with self._changed:
                self._watches.remove(watch)

    def _patrol(self) -> None:
        while True:
            with self._changed:
                if not self._watches:
                    self._is_idle = True
                    self._changed.wait()
                    self._is_idle = False
                for watch in self._watches:
                    watch.check()
            time.sleep(_PERIOD)  # Also with none to watch, or each quick task would wake it.
