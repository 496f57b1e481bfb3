"""Sample several modules in turns, each in a runner of its own."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import psutil

from ireefleet_jobs.base.faults import Failure
from ireefleet_jobs.protocol.tasks import BenchmarkCandidate
from ireefleet_jobs.spec.job_spec import Benchmark
from ireefleet_jobs.timing.statistics import paired_ratio
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.resources import default_threads
from ireefleet_workers.children.warm import WarmChild
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.runner.sampling import rounds_for
from ireefleet_workers.runner.wire import Header, Payload
from ireefleet_workers.steps.running import ask_runner, device_uri, inputs_of, run_request

_GENERATIONS = 6
"""Where a process's memory happens to lie moves its time by some percent, for as long as it lives.
So runners are replaced along the way, and that luck shows in the samples as noise."""
_MOST_EXTENSION = 4
_ROUNDS_IF_COMPARED = 300
"""The shorter the turns, the more alike the machine is in the two that make a pair."""


@dataclass(eq=False)
class CandidateSamples:
    entry: BenchmarkCandidate
    calls: list[Header]
    inputs: list[Payload]
    samples: list[float] = field(default_factory=list)
    figures: Header = field(default_factory=dict)
    """What its latest runner said when it was ready."""
    failure: Failure | None = None
    child: WarmChild | None = None
    cpu: float = 0
    """Seconds that its latest runner has used."""


class InterleavedBenchmark:
    def __init__(
        self, entries: Sequence[BenchmarkCandidate], settings: Benchmark, attempt: Attempt
    ) -> None:
        self.candidates = [
            CandidateSamples(entry, *inputs_of(entry.execution, attempt)) for entry in entries
        ]
        self._settings, self._attempt = settings, attempt
        self._sampling = self._foreign = 0.0

    @property
    def foreign_cores(self) -> float:
        """How many of our cores other programs kept busy while samples were taken."""
        return max(0.0, self._foreign) / max(self._sampling, 0.5)  # The kernel counts in ticks.

    def run(self) -> None:
        seconds = self._settings.time
        try:
            setting_up = self._renew_runners()
            slowest = max((candidate.figures["estimate"] for candidate in self._running), default=1)
            most = [_ROUNDS_IF_COMPARED] * (len(self.candidates) > 1)
            rounds = rounds_for(seconds, self._settings.samples, 2 * slowest, *most)
            # Loading may take no more than sampling does.
            sampling = len(self.candidates) * max(seconds, rounds * slowest)
            lifetime = -(-rounds // max(1, min(_GENERATIONS, int(sampling / setting_up))))
            done, most_seconds = 0, _MOST_EXTENSION * sampling
            while True:
                with self._watching_the_cores():
                    for number in range(done, done := done + lifetime):
                        self._round(number, seconds / rounds)
                is_spent = done >= self._settings.samples and self._sampling >= most_seconds
                if is_spent or not self._running or (done >= rounds and self._is_sharp()):
                    return
                self._renew_runners()
        finally:
            self._end_runners()

    @property
    def _running(self) -> list[CandidateSamples]:
        return [candidate for candidate in self.candidates if not candidate.failure]

    def _round(self, number: int, seconds: float) -> None:
        for candidate in self._running[:: -1 if number % 2 else 1]:  # So that a drift favours none.
            if reply := self._ask(candidate, {"op": "sample", "seconds": seconds}):
                candidate.samples.append(reply["sample"])

    def _is_sharp(self) -> bool:
        """Judged by the intervals' widths alone: stopping at a verdict would invite false ones."""
        candidates = sorted(self._running, key=lambda candidate: min(candidate.samples))[:2]
        ratio = (
            paired_ratio(*(candidate.samples for candidate in candidates))
            if len(candidates) > 1
            else None
        )
        return not ratio or ratio.high / ratio.low < 1 + self._settings.threshold

    def _renew_runners(self) -> float:
        self._end_runners()
        settings, attempt, start = self._settings, self._attempt, time.monotonic()
        for candidate in self._running:
            execution = candidate.entry.execution
            kind = attempt.runner_kind(device_uri(execution, attempt), candidate.entry.toolchain)
            candidate.child = attempt.pool.start(kind)
            request = run_request(execution, candidate.calls, candidate.child, attempt)
            options = {
                "op": "prepare",
                "threads": candidate.entry.threads or default_threads(),
                "streamed": candidate.entry.mode == "streamed",
                "warm_up": settings.time / 20,
            }
            candidate.figures = (
                self._ask(candidate, request | options, candidate.inputs) or candidate.figures
            )
        return time.monotonic() - start

    def _end_runners(self) -> None:
        for candidate in self.candidates:
            if candidate.child:
                candidate.child.discard()
            candidate.child = None

    def _ask(
        self, candidate: CandidateSamples, request: Header, inputs: Sequence[Payload] = ()
    ) -> Header | None:
        """A lane that fails is out, and the others go on."""
        attempt, child = self._attempt, candidate.child
        assert child
        # `run_timeout` bounds one pass over the calls, and a request makes up to three.
        child_limits = attempt.child_limits(
            "The program", self._settings.time + 3 * attempt.order.limits.run_timeout
        )
        try:
            reply, _ = ask_runner(attempt, child, child_limits, request, inputs)
        except TaskFailedError as error:
            if not error.failure.is_programs:
                raise
            candidate.failure = error.failure
            return None
        candidate.cpu = reply["cpu"]
        return reply

    @contextmanager
    def _watching_the_cores(self) -> Iterator[None]:
        def foreign() -> float:
            cores: list[Any] = psutil.cpu_times(percpu=True)
            ours = [cores[i] for i in os.sched_getaffinity(0) if i < len(cores)]
            busy: float = sum(c.user + c.nice + c.system + c.steal for c in ours)
            return busy - sum(candidate.cpu for candidate in self.candidates)

        start, before = time.monotonic(), foreign()
        yield
        self._sampling += time.monotonic() - start
        self._foreign += foreign() - before
