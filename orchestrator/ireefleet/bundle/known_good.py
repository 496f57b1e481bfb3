"""The known-good suite, compiled beforehand for a machine that has no compiler."""

import subprocess

from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_workers.base.diagnostics import compiler_problem
from ireefleet_workers.base.software import installed_toolchain
from ireefleet_workers.steps.device_check import SUITE


def compile_suite(kind: str, arch: str | None) -> bytes:
    flags = CompileTarget.of(kind, arch, ()).compiler_flags(None)
    command = [str(installed_toolchain().compiler), "-", *flags]
    compiled = subprocess.run(command, input=SUITE.read_bytes(), capture_output=True, check=False)
    if compiled.returncode:
        problem = compiler_problem(compiled.stderr.decode(errors="replace"))
        raise UnavailableError(
            f"The known-good suite does not compile for {arch or kind}: {problem}"
        )
    return compiled.stdout
