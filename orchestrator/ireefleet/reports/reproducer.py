"""A result as files and a script that repeat it with stock IREE tools alone."""

import json
import shlex
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TypeVar

from ireefleet.reports.files import Member, Reader
from ireefleet_jobs.backends import BACKENDS
from ireefleet_jobs.errors import RequestError
from ireefleet_jobs.flags import name_of
from ireefleet_jobs.job import Files, JobLimits
from ireefleet_jobs.outcomes import is_failure
from ireefleet_jobs.report import AttemptLog, Result
from ireefleet_jobs.spellings import respelled
from ireefleet_jobs.stock import StockCall, module_flags, parameter_files
from ireefleet_jobs.tasks import (
    CompileRequest,
    ImportRequest,
    Request,
    VerifyRequest,
    Work,
)
from ireefleet_jobs.tensors.sources import Opener
from ireefleet_jobs.tensors.types import raw_bytes
from ireefleet_jobs.text import printable
from ireefleet_jobs.toolchains import has_old_comparison
from ireefleet_jobs.value import Digest

R = TypeVar("R", bound=Request)
_PUBLIC_IMPORTERS = {
    "onnx": "iree-import-onnx {} -o imported.mlir",
    "tflite": "tosa-converter-for-tflite {} --bytecode -o imported.mlirbc",
    "tensorflow": "iree-import-tf {} --tf-savedmodel-exported-names= -o imported.mlirbc",
}


class Reproducer:
    def __init__(
        self, result: Result, work: Sequence[Work], logs: Sequence[AttemptLog], limits: JobLimits
    ) -> None:
        self._result, self._work, self._logs, self._limits = result, work, logs, limits
        self._import, self._compile = self._last(ImportRequest), self._last(CompileRequest)
        self._verify = self._last(VerifyRequest)
        if self._import is None:
            raise RequestError(
                f"Nothing ran for this result, so there is nothing to repeat. {result.message}"
            )
        self._is_ready_module = self._import.model.frontend == "vmfb"

    def digests(self) -> set[Digest]:
        return {*self._stored().values(), *(self._verify.own_inputs() if self._verify else ())}

    def members(self, read: Reader, open: Opener) -> Iterator[Member]:
        calls, commands = self._calls(open), self._build_commands()
        if self._verify:
            commands += self._run_commands(self._verify, calls)
        elif self._result.step in ("reference", "verify") and is_failure(self._result.outcome):
            commands += _cannot_show("The case was refused before it ran")
        yield "repro.sh", [self._script(commands).encode()]
        yield "README.txt", [self._readme().encode()]
        yield from ((name, read(digest)) for name, digest in self._stored().items())
        for call in calls:
            yield from ((name, [bytes(raw_bytes(load()))]) for name, load in call.files.items())
        if self._verify and len(calls) > 1:
            yield "calls.py", [(resources.files(__package__) / "calls.py.txt").read_bytes()]
            listed = [self._call_flags(self._verify, call) for call in calls]
            yield "calls.json", [json.dumps(listed, indent=2).encode()]

    def _last(self, kind: type[R]) -> R | None:
        """Of the route whose outcome the result has: the first, unless a later one worked."""
        found = [(w.request, w.answer) for w in self._work if isinstance(w.request, kind)]
        worked = [request for request, answer in found if not answer.failure]
        is_settled = kind is VerifyRequest or self._result.step in ("import", "compile")
        return (found[0][0] if is_settled or not worked else worked[-1]) if found else None

    def _stored(self) -> Files:
        assert self._import
        model, files = self._import.model, dict[str, Digest]()
        if model.frontend != "mlir" or not self._compile:
            files |= {f"model/{name}": digest for name, digest in model.files.items()}
        if self._compile:
            files |= {f"source/{name}": digest for name, digest in self._compile.files.items()}
        if self._verify:
            files |= parameter_files(self._verify.execution)
        kept = {
            n: d for n, d in self._result.files.items() if n.startswith(("crash/", "framework/"))
        }
        return files | kept

    def _calls(self, open: Opener) -> list[StockCall]:
        if not self._verify:
            return []
        execution = self._verify.execution
        return [
            StockCall(open, call, built, f"call_{i + 1}_" * (len(execution.calls) > 1))
            for i, (call, built) in enumerate(zip(execution.calls, execution.built, strict=True))
        ]

    def _build_commands(self) -> list[str]:
        assert self._import
        model = shlex.quote(f"model/{self._import.model.name}")
        if self._compile:
            arguments = [
                self._compile.source_argument,
                *self._compiler_flags(self._compile),
                "-o",
                "../module.vmfb",
            ]
            program = f"{self._limit(self._limits.compile_timeout, 'compile')}iree-compile"
            return [f"(cd source && {_wrapped(program, arguments)})"]
        if self._is_ready_module:
            return [f"cp {model} module.vmfb", "iree-dump-module module.vmfb >/dev/null"]
        importer = _PUBLIC_IMPORTERS.get(self._import.model.frontend, "")
        if self._import.model.frontend == "mlir":
            importer = "iree-compile {} --compile-to=input -o /dev/null"
        if not importer or self._import.model.name.endswith((".py", ".keras")):
            return _cannot_show("The import failed")
        return [importer.format(model)]

    def _run_commands(self, verify: VerifyRequest, calls: Sequence[StockCall]) -> list[str]:
        kind = (self._result.device_id or "/cpu").split("/")[1]
        device = BACKENDS[kind].driver
        device = verify.execution.driver or device if device.startswith("local-") else device
        module = module_flags(verify.execution, device)
        limit = self._limit(self._limits.run_timeout, "verify")
        flags = [self._call_flags(verify, call) for call in calls]
        if len(calls) > 1:  # The tool makes one call, and these share the module's state.
            return [_wrapped(f"{limit}python3 calls.py", module)]
        commands = [_wrapped(f"{limit}iree-run-module", [*module, *flags[0]])]
        if self._result.timing:
            commands.append(_wrapped("iree-benchmark-module", [*module, *calls[0].input_flags()]))
        return commands

    def _call_flags(self, verify: VerifyRequest, call: StockCall) -> list[str]:
        tolerance = call.tolerance_flags(verify.tolerance, verify.conversions)
        if has_old_comparison(self._result.toolchain or ""):
            tolerance = [flag for flag in tolerance if "rtol" not in flag and "bf16" not in flag]
        return [*call.input_flags(), *call.expectation_flags(), *tolerance]

    def _limit(self, seconds: float, step: str) -> str:
        return f"timeout {seconds:g} " * (
            (self._result.outcome, self._result.step) == ("timeout", step)
        )

    def _compiler_flags(self, request: CompileRequest) -> Sequence[str]:
        """As they were spelled for its compiler, which may be an older one."""
        commands = (each.command for each in self._logs if each.step == "compile" and each.command)
        known = {name_of(word) for word in shlex.split(next(commands, ""))}
        return [respelled(flag, known) for flag in request.flags]

    def _script(self, commands: Sequence[str]) -> str:
        heading = "#!/bin/sh\n# README.txt says what this shows, and which tools it needs.\nset -ex"
        return "\n".join([heading, 'cd "$(dirname "$0")"', *commands, ""])

    def _readme(self) -> str:
        result = self._result
        builds = {
            name: build for w in self._work for name, build in w.request.software.items() if build
        }
        packages = " ".join(
            f"iree-base-{part}=={result.toolchain}" for part in ("compiler", "runtime")
        )
        if self._import and self._import.toolchain and self._import.toolchain.wheels:
            packages = " ".join(self._import.toolchain.wheels)
        lines = [
            f"{result.label}: {result.outcome} at {result.step}",
            result.message,
            f"\nTo repeat it:\n  pip install {packages}\n  sh repro.sh\n",
            *(f"{name}: build {build}" for name, build in builds.items()),
            f"Architecture: {result.arch or '-'}\nDevice: {result.device_id or '-'}",
        ]
        if any(name.startswith("crash/") for name in result.files):
            lines.append(
                "\nMLIR's own reproducer:\n  iree-opt --run-reproducer crash/reproducer.mlir"
            )
        for log in (each for each in self._logs if each.log):
            lines.append(f"\n== What {log.step} printed on {log.node}\n$ {log.command}\n{log.log}")
        return printable("\n".join(lines)) + "\n"


def _cannot_show(what: str) -> list[str]:
    return [f"echo '{what}, which no stock command shows. See README.txt.'", "exit 2"]


def _wrapped(program: str, arguments: Sequence[str]) -> str:
    return " \\\n  ".join([program, *map(shlex.quote, arguments)])
