"""Any device, through IREE's own command-line tools.

They only run the module and write its outputs to files. Their own comparison is never used, since
it passes wrong answers.
"""

import json
import os
import re
import shlex
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from ireefleet_jobs.base.errors import InputError
from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.iree.toolchains import BENCHMARK_TOOL, RUN_TOOL, Toolchain
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import runtime_problem
from ireefleet_workers.children.warm import IN_MEMORY
from ireefleet_workers.children.watchdog import ChildLimits, TaskFailedError, failed
from ireefleet_workers.runner.wire import Header, Payload
from ireefleet_workers.sessions import tool_values
from ireefleet_workers.sessions.failures import advising_on_a_crash, refusal
from ireefleet_workers.sessions.hosts import host_of
from ireefleet_workers.sessions.runtimes import runtime_for
from ireefleet_workers.sessions.session import CallOutputs, DeviceSession, ModuleCalls, TimingSetup

_STATUS = re.compile(r"^.*\b[A-Z_]{7,}; .*", re.MULTILINE)
_IS_BROKEN = "That says nothing about the program. Check that tool's build."
_TIMES = "times.json"
_SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}
_SHORTEST_SAMPLE = 0.02
"""A new process is cold for a while, and the tool gives only the mean of its calls."""


class ToolSession(DeviceSession):
    """Each call has a process of its own, so no state passes from one to the next."""

    def __init__(
        self, attempt: Attempt, uri: str, toolchain: Toolchain | None, *, for_timing: bool
    ) -> None:
        super().__init__(attempt, uri, toolchain, for_timing=for_timing)
        self._host = host_of(attempt, runtime := runtime_for(attempt, toolchain))
        if toolchain and not runtime.identity:
            self.warnings = (f"Its runtime was that in {runtime.owner}, not {toolchain.name}'s.",)

    @property
    def folder(self) -> Path:
        """Where the files that a tool has written are."""
        return self._host.folder

    def load(self, program: ModuleCalls) -> None:
        self._flags = [f"--device={self.uri}"]
        for index, each in enumerate(program.parameters):
            if "=" in each.scope:
                problem = f"{RUN_TOOL} cannot take a parameter scope with = in its name. Rename it."
                raise failed(Fault.UNSUPPORTED, problem)
            path = self._host.place(f"parameters_{index}.{each.format}", each.digest)
            self._flags.append(f"--parameters={f'{each.scope}=' if each.scope else ''}{path}")
        self._flags.append(f"--module={self._host.place('module.vmfb', program.module)}")
        tensors, self._calls = iter(program.tensors), program.calls
        self._inputs = [tool_values.input_flags(call["inputs"], tensors) for call in self._calls]

    def call(self, limits: ChildLimits) -> CallOutputs:
        made = CallOutputs([], [[] for _ in self._calls], [])
        for index in range(len(self._calls)):
            try:
                made.described.append(self._call(index, limits, made.tensors))
            except InputError as error:
                raise refusal(str(error)) from None
        return made

    def prepare_timing(
        self, limits: ChildLimits, *, threads: int, is_streamed: bool, warm_up: float
    ) -> TimingSetup:
        if is_streamed:
            problem = f"{BENCHMARK_TOOL} cannot stream calls as our runner does. Time it with sync."
            raise failed(Fault.UNSUPPORTED, problem)
        self.use_threads(threads)
        began = time.monotonic()
        estimate = self.sample(limits, 0)
        used = 1 if self.uri == "local-sync" else threads
        return TimingSetup(estimate, None, used, time.monotonic() - began, BENCHMARK_TOOL)

    def use_threads(self, threads: int) -> None:
        self._flags.append(f"--task_topology_max_group_count={threads}")

    def sample(self, limits: ChildLimits, seconds: float) -> float:
        flags = [
            f"--benchmark_min_time={max(seconds, _SHORTEST_SAMPLE):.4f}s",
            f"--benchmark_min_warmup_time={_SHORTEST_SAMPLE / 2}",
            f"--benchmark_out={_TIMES}",
        ]
        self.run_tool(BENCHMARK_TOOL, flags, limits, [_TIMES])
        self.cpu_seconds = self._host.cpu_seconds
        try:
            with self.attempt.open_made(self.folder / _TIMES) as file:
                (run,) = json.loads(file.read(1 << 20))["benchmarks"]
            seconds = float(run["real_time"]) * _SECONDS_IN[run["time_unit"]]
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            seconds = 0
        if not 0 < seconds < float("inf"):
            raise self._gave_nothing(BENCHMARK_TOOL, "a time")
        return seconds

    def close(self) -> None:
        """Its files go with the attempt's."""

    def run_tool(
        self,
        tool: str,
        more_flags: Sequence[str],
        limits: ChildLimits,
        outputs: Sequence[str] = (),
        *,
        call: int = 0,
        stdout: str = "",
    ) -> str:
        """On one of the calls. Gives what it printed."""
        flags, inputs = self._inputs[call]
        function = _function_flag(self._calls[call]["function"])
        command = [tool, *self._flags, function, *flags, *more_flags]
        self.attempt.command, log = shlex.join(command), self.attempt.log
        with advising_on_a_crash(limits):
            status, printed = self._host.run(command, limits, inputs, outputs, stdout)
        if status:
            raise self._failure(tool, status, printed)
        if tool == BENCHMARK_TOOL:
            self.attempt.log = log  # There are hundreds of samples, which all print the same.
        return printed

    def _call(self, index: int, limits: ChildLimits, tensors: list[Payload]) -> list[Header]:
        """An npy file has the shape. For other types, a first run prints it."""
        declared, printed = self._calls[index]["outputs"], None
        if not all(map(tool_values.fits_npy, declared)):
            listing = self.run_tool(RUN_TOOL, ["--output_max_element_count=0"], limits, call=index)
            if len(printed := tool_values.printed_types(listing)) != len(declared):
                raise self._gave_nothing(RUN_TOOL, "the outputs")
        names = [f"output_{i}.{'bin' if printed else 'npy'}" for i in range(len(declared))]
        flags = [f"--output=@{name}" for name in names]
        said = self.run_tool(RUN_TOOL, flags, limits, names, call=index)
        if not all((self.folder / name).exists() for name in names):
            raise self._gave_nothing(RUN_TOOL, "the outputs")
        if not names and "EXEC @" not in said:
            raise self._gave_nothing(RUN_TOOL, "a sign of the call")
        described: list[Header] = []
        for number, name in enumerate(names):
            type, is_number = printed[number] if printed else (None, "number" in declared[number])
            type, data = self._read(name, type)
            if is_number and isinstance(data, bytes):
                described.append({"number": tool_values.number_in(data, type.dtype)})
            else:
                described.append({"shape": list(type.shape), "element": type.dtype.hal_code})
                tensors.append(data)
        return described

    def _read(self, name: str, type: TensorType | None) -> tuple[TensorType, Payload]:
        """Its type, and its bytes: a copy, since the tool's own file is not to be trusted."""
        with self.attempt.open_made(self.folder / name) as file:
            type = type or tool_values.npy_type(file)
            if (size := os.fstat(file.fileno()).st_size - file.tell()) != type.byte_size:
                raise InputError(f"{RUN_TOOL} wrote {size:,} bytes for an output of {type}")
            if size <= IN_MEMORY:
                return type, file.read()
            with (copy := self.attempt.as_file(b"")).open("wb") as target:
                shutil.copyfileobj(file, target, 1 << 20)
            return type, copy

    def _failure(self, tool: str, status: int, printed: str) -> TaskFailedError:
        runtime = self._host.runtime
        if not (said := _STATUS.search(printed)):
            last = runtime_problem(printed.strip().rpartition("\n")[2])
            problem = f"{tool} of {runtime.owner} exited with status {status}"
            # IREE's runtime gives a status for whatever it refuses, so this tool is broken.
            return failed(Fault.UNSUPPORTED, f"{problem}{last and ': '}{last}. {_IS_BROKEN}")
        if "version mismatch" in said[0] and not runtime.identity:
            return failed(
                Fault.UNSUPPORTED,
                f"The runtime in {runtime.owner} is of another release than the compiler "
                f"({runtime_problem(said[0])}). Choose its release with --toolchain.",
            )
        return refusal(
            re.sub(r"; (processing|outputting|invoking function|`a?sync func).*", "", said[0])
        )

    def _gave_nothing(self, tool: str, what: str) -> TaskFailedError:
        problem = f"{tool} of {self._host.runtime.owner} exited with 0, but did not give {what}."
        return failed(Fault.UNSUPPORTED, f"{problem} {_IS_BROKEN}")


def _function_flag(name: str) -> str:
    """IREE's parser drops white space around this value, and then one pair of quotes."""
    return f'--function="{name}"' if name != name.strip().strip('"') else f"--function={name}"
