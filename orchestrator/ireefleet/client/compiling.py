"""Have the fleet compile one model for this machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from ireefleet.client.compiled import CompiledModule
from ireefleet.client.handle import JobHandle
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.results.report import ArtifactRecord
from ireefleet_jobs.spec.job_spec import Case, JobSpec, Program, Target


class _Fleet(Protocol):
    def submit(self, *sources: JobSpec) -> JobHandle: ...
    def artifact(self, digest: str) -> ArtifactRecord: ...
    def download(self, digest: str, path: Path) -> None: ...


def compile_module(
    fleet: _Fleet, model: Any, target: Target | str, inputs: Any, keys: Mapping[str, Any]
) -> CompiledModule:
    if isinstance(target, str):
        device, _, arch = target.partition(":")
        target = Target(device=device, arch=arch or None)
    if target.sweep or keys.get("parameters"):
        raise RequestError("`compile` takes neither `sweep` nor `parameters`. Use `submit`.")
    cases = {} if inputs is None else {"case": Case(inputs=inputs)}
    program = Program.of({"source": model, **cases, **keys})
    spec = JobSpec(target=(target.replace(run=False),), program=(program,))
    (result,) = fleet.submit(spec).wait().raise_for_status().results
    assert result.artifact
    driver = CompileTarget.of(target.device, None, (*target.flags, *program.flags)).backend.driver
    return CompiledModule(result, fleet.artifact(result.artifact).functions, driver, fleet.download)
