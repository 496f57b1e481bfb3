"""A result as files and a script that repeat it with stock IREE tools alone.

The script fails if and only if the result did. Where no stock command can show a failure, it says
so and exits with 2.
"""

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ireefleet.reports.files import Member, Reader
from ireefleet.reports.reproducer.running import RunScript, script_named
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.outcomes import NO_VERDICT, Outcome, is_failure
from ireefleet_jobs.base.text import printable
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.iree.backends import BACKENDS
from ireefleet_jobs.iree.flags import name_of, respelled
from ireefleet_jobs.protocol.building import CompileRequest, ImportRequest
from ireefleet_jobs.protocol.calls import module_files, parameter_files
from ireefleet_jobs.protocol.records import TaskRecord, compile_of, deciding_task
from ireefleet_jobs.protocol.running import CompareRequest, VerifyRequest
from ireefleet_jobs.protocol.tasks import Request
from ireefleet_jobs.resolve.job import Files, JobLimits
from ireefleet_jobs.results.report import AttemptLog, Result
from ireefleet_jobs.tensors.sources import Opener
from ireefleet_jobs.tensors.types import TensorType

R = TypeVar("R", bound=Request)


class _Importer(NamedTuple):
    command: str = ""
    packages: tuple[str, ...] = ()


_PUBLIC_IMPORTERS = {
    "mlir": _Importer("iree-compile {} --compile-to=input -o /dev/null"),
    "onnx": _Importer("iree-import-onnx {} -o imported.mlir", ("onnx",)),
    "tflite": _Importer(
        "tosa-converter-for-tflite {} --bytecode -o imported.mlirbc", ("tosa-converter-for-tflite",)
    ),
    "tensorflow": _Importer(
        "iree-import-tf {} --tf-savedmodel-exported-names= -o imported.mlirbc",
        ("iree-tools-tf", "tensorflow"),
    ),
}
_SET_RUNTIME = (
    "Set RUNTIME to the command that starts iree-run-module for the device, such as: "
    "qemu-aarch64-static -cpu max -L /usr/aarch64-linux-gnu FOLDER/iree-run-module"
)


class Reproducer:
    def __init__(
        self,
        result: Result,
        work: Sequence[TaskRecord],
        logs: Sequence[AttemptLog],
        limits: JobLimits,
    ) -> None:
        self._result, self._work, self._logs, self._limits = result, work, logs, limits
        self.importing, self.compiling = self._last(ImportRequest), self._last(CompileRequest)
        self._verify = self._last(VerifyRequest)
        if self.importing is None:
            raise RequestError(
                f"Nothing ran for this result, so there is nothing to repeat. {result.message}"
            )
        if result.outcome in NO_VERDICT:
            raise RequestError(
                f"This result is {result.outcome}, which says nothing about its program, so there "
                f"is nothing to repeat. See `ireefleet logs {result.id}`, or retry the job."
            )
        self._is_ready_module = self.importing.model.frontend == "vmfb"
        self._importer = _PUBLIC_IMPORTERS.get(self.importing.model.frontend, _Importer())
        self._compare = self._last(CompareRequest) if result.outcome == Outcome.DISAGREED else None

    @property
    def is_for_attached_device(self) -> bool:
        """Say whether it ran on a board or an emulator, whose ids have a name after the kind."""
        return (self._result.device_id or "").partition("/")[2].startswith("cpu/")

    def digests(self) -> set[Digest]:
        requests = (each for each in (self._verify, self._compare) if each)
        return {*self._stored().values(), *(d for each in requests for d in each.own_inputs())}

    def members(self, read: Reader, open: Opener) -> Iterator[Member]:
        building, running, closing = self.commands(open)
        yield "repro.sh", [self._script([*building, *running, *closing]).encode()]
        yield "README.txt", [self.readme().encode()]
        yield from self.files(read, open)

    def commands(self, open: Opener) -> tuple[list[str], list[str], list[str]]:
        """Give the commands that build the module, that run it, and that note a hidden failure."""
        running, closing = self.run_script(open), []
        if is_failure(self._result.outcome) and (what := self._not_shown()):
            closing = [f"echo '{what}, which no stock command shows. See README.txt.'", "exit 2"]
        building = self._build_commands()
        building += (
            self._compile_command(request, f"source_of_{name}", name)
            for name, _, request in self._further_modules()
            if request
        )
        if running and self.is_for_attached_device:
            building.append(f'[ -n "$RUNTIME" ] || {{ echo {shlex.quote(_SET_RUNTIME)}; exit 2; }}')
        return building, self._run_commands(running) if running else [], closing

    def run_script(self, open: Opener) -> RunScript | None:
        return self._running(self._verify, open) if self._verify else None

    def files(self, read: Reader, open: Opener) -> Iterator[Member]:
        """Yield every file that the commands read."""
        running = self.run_script(open)
        yield from ((name, read(digest)) for name, digest in self._stored().items())
        yield from running.members() if running else ()
        if self._result.outcome == Outcome.OUT_OF_MEMORY:
            yield script_named("within_memory.py")

    def _not_shown(self) -> str:
        """The failure, if the commands before may all succeed although it is still there."""
        if self._result.outcome == Outcome.OVER_LIMIT:
            return "It is over a ceiling"
        match self._result.step:
            case "weights":
                return "Its random weights could not be made"
            case "import":
                return "The import failed"
            case "benchmark":
                return "The case verified and then failed while it was timed"
            case "reference":
                return "The framework failed on this case"
            case "verify" if not self._verify:
                return "The case was refused before it ran"
        return ""

    def _last(self, kind: type[R]) -> R | None:
        return deciding_task(kind, self._result.step, self._work)[0]

    def _stored(self) -> Files:
        assert self.importing
        model, files = self.importing.model, dict[str, Digest]()
        if model.frontend != "mlir" or not self.compiling:
            files |= {f"model/{name}": digest for name, digest in model.files.items()}
        if self.compiling:
            files |= {f"source/{name}": digest for name, digest in self.compiling.files.items()}
        if self._verify:
            files |= parameter_files(self._verify.execution)
        for name, digest, request in self._further_modules():
            sources = request.files.items() if request else ()
            files |= {f"source_of_{name}/{path}": each for path, each in sources} or {name: digest}
        kept = {
            n: d for n, d in self._result.files.items() if n.startswith(("crash/", "framework/"))
        }
        return files | kept

    def _running(self, verify: VerifyRequest, open: Opener) -> RunScript:
        device = BACKENDS[(self._result.device_id or "/cpu").split("/")[1]].driver
        if device.startswith("local-"):
            device = verify.execution.driver or device
        rules = self._compare or verify
        ours = [output.artifact for output in self._result.outputs]
        runs = self._compare.runs if self._compare else ()
        others = [run for run in runs if [output.artifact for output in run] != ours]
        return RunScript(verify, device, open, others, rules.tolerance, rules.conversions)

    def _further_modules(self) -> Iterator[tuple[str, Digest, CompileRequest | None]]:
        files = module_files(self._verify.execution) if self._verify else {}
        return ((name, digest, compile_of(digest, self._work)) for name, digest in files.items())

    def _compile_command(self, request: CompileRequest, folder: str, output: str) -> str:
        arguments = [request.source_argument, *self._compiler_flags(request), "-o", f"../{output}"]
        program = f"{self._limit(self._limits.compile_timeout, 'compile')}iree-compile"
        return f"(cd {folder} && {_wrapped(program, arguments)})"

    def _build_commands(self) -> list[str]:
        assert self.importing
        model = shlex.quote(f"model/{self.importing.model.name}")
        if self.compiling:
            return [self._compile_command(self.compiling, "source", "module.vmfb")]
        if self._is_ready_module:
            return [f"cp {model} module.vmfb", "iree-dump-module module.vmfb >/dev/null"]
        if not self._importer.command or self.importing.model.name.endswith((".py", ".keras")):
            return []
        return [self._importer.command.format(model)]

    def _run_commands(self, running: RunScript) -> list[str]:
        (program, *arguments), *others = running.commands()
        limit = self._limit(self._limits.run_timeout, "verify")
        if self.is_for_attached_device:
            if program != "iree-run-module":
                return ["echo 'This case needs Python on the device. See README.txt.'", "exit 2"]
            return [_wrapped(f"{limit}$RUNTIME", arguments), *map(shlex.join, others)]
        commands = [_wrapped(limit + program, arguments), *map(shlex.join, others)]
        if self._result.timing and program == "iree-run-module":
            flags = [*running.module_flags, *running.calls[0].input_flags(running.open)]
            commands.append(_wrapped("iree-benchmark-module", flags))
        return commands

    def _limit(self, seconds: float, step: str) -> str:
        """What to put before the command of a step, if the result met a limit there."""
        if self._result.step != step:
            return ""
        if self._result.outcome == Outcome.OUT_OF_MEMORY:
            folder = ".." if step == "compile" else "."
            return f"python3 {folder}/within_memory.py {self._limits.memory} "
        return f"timeout {seconds:g} " if self._result.outcome == Outcome.TIMEOUT else ""

    def _compiler_flags(self, request: CompileRequest) -> Sequence[str]:
        """Give the flags as they were spelled for its compiler, which may be an older one."""
        commands = (each.command for each in self._logs if each.step == "compile" and each.command)
        known = {name_of(word) for word in shlex.split(next(commands, ""))}
        return [respelled(flag, known) for flag in request.flags]

    def _script(self, commands: Sequence[str]) -> str:
        heading = "#!/bin/sh\n# README.txt says what this shows, and which tools it needs.\nset -ex"
        return "\n".join([heading, 'cd "$(dirname "$0")"', *commands, ""])

    def readme(self) -> str:
        result = self._result
        builds = {
            name: build for w in self._work for name, build in w.request.software.items() if build
        }
        packages = " ".join(
            f"iree-base-{part}=={result.toolchain}" for part in ("compiler", "runtime")
        )
        used = next(filter(None, (each.request.toolchain for each in self._work)), None)
        setting_up = f"pip install {' '.join(used.wheels) if used and used.wheels else packages}"
        if used and used.build:
            setting_up = f"export PATH=BUILD/tools:$PATH  # {used.name}, build {result.build}\n  "
            setting_up += "pip install numpy"
        purpose = ", to import it" if used and used.build else ""
        further = ["ml_dtypes", *(() if self.compiling else self._importer.packages)]
        lines = [
            f"{result.label}: {result.outcome} at {result.step}",
            result.message,
            f"\nTo repeat it:\n  {setting_up} {' '.join(further)}\n  sh repro.sh\n",
            *(f"{name}: build {build}{purpose}" for name, build in builds.items()),
            f"Architecture: {result.arch or '-'}\nDevice: {result.device_id or '-'}",
        ]
        if self.is_for_attached_device:
            fetching = (
                "pip install --no-deps --only-binary=:all: --platform=manylinux_2_28_aarch64 "
                f"--target=arm iree-base-runtime=={result.toolchain}"
            )
            if not result.build:
                lines.append(
                    f"\nFor aarch64, FOLDER is arm/iree/_runtime_libs after:\n  {fetching}"
                )
            where = "under qemu" if result.emulated else "on a board"
            lines.append(
                f"\nIt ran {where}. {_SET_RUNTIME}\nTo run it on a board, copy this folder there "
                "once the script has made module.vmfb, and give the command that follows."
            )
        if self._compare:
            lines.append(
                "\nThe files other_*.bin hold what the other devices gave. The script fails while "
                "this device differs from them, and cannot tell which side is right."
            )
        if any(TensorType.parse(each.type).dtype.kind == "uint" for each in result.outputs):
            lines.append(
                "\nIREE's tools take unsigned outputs as signed ones with the same bits, so they "
                "print a byte of 250 as -6."
            )
        if any(name.startswith("crash/") for name in result.files):
            lines.append(
                "\nMLIR's own reproducer:\n  iree-opt --run-reproducer crash/reproducer.mlir"
            )
        for log in (each for each in self._logs if each.log):
            lines.append(f"\n== What {log.step} printed on {log.node}\n$ {log.command}\n{log.log}")
        return printable("\n".join(lines)) + "\n"


def _wrapped(program: str, arguments: Sequence[str]) -> str:
    return " \\\n  ".join([program, *map(shlex.quote, arguments)]).replace(" -o \\\n  ", " -o ")
