"""What every flow of one program on one target shares."""

from dataclasses import dataclass, replace

from ireefleet_jobs.devices.inventory import CodeTarget, Needs
from ireefleet_jobs.iree.targets import CompileTarget
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.protocol.steps.compile import Compiled
from ireefleet_jobs.protocol.tasks import TaskSpec
from ireefleet_jobs.resolve.job import Job, JobProgram, JobTarget
from ireefleet_jobs.spec.frontends import FRONTENDS, Frontend


@dataclass(frozen=True)
class ProgramOnTarget:
    job: Job
    program: JobProgram
    target: JobTarget
    toolchain: dict[str, str]
    framework: dict[str, str]
    compiler: dict[str, str]
    """Each a name with its fingerprint, as found on a node that may do that work."""
    on_demand: Toolchain | None = None
    """The toolchain, if no node has it as its own. `toolchain` and `compiler` are then empty."""

    @property
    def frontend(self) -> Frontend:
        return FRONTENDS[self.program.model.frontend]

    @property
    def runtime(self) -> dict[str, str]:
        """Any build of the toolchain will do: that for another CPU has another fingerprint."""
        return dict.fromkeys(self.toolchain, "")

    @property
    def compiler_needs(self) -> Needs:
        on = tuple(self.target.compile_on.items())
        return Needs(software=tuple(self.compiler.items()), on=on)

    def needs_of(self, compiled: Compiled) -> Needs:
        """The module's own word on what it runs on; one with no kernels has none to give."""
        kind = self.program.compile_target_for(self.target).backend.kind
        code = sorted(compiled.code, key=lambda code: code.kind != kind) or [CodeTarget(kind=kind)]
        software, on = tuple(self.runtime.items()), tuple(self.target.on.items())
        return Needs(software=software, code=code[0], on=on)

    def compile_target_for(self, target: JobTarget) -> CompileTarget:
        compile_target = self.program.compile_target_for(target)
        is_for_no_device = self.job.bundling and not compile_target.arch
        return (
            replace(compile_target, arch=compile_target.backend.baseline)
            if is_for_no_device
            else compile_target
        )

    def task(
        self, request: Request, label: str, needs: Needs | None = None, instead: Needs | None = None
    ) -> TaskSpec:
        needs = needs or Needs(software=tuple(request.software.items()))
        if self.on_demand and request.uses_toolchain:
            request = request.replace(toolchain=self.on_demand)
        return TaskSpec(
            request,
            needs,
            self.program.limits,
            label,
            instead=instead,
            priority=self.job.priority,
            ignores_cache=not self.job.cache,
        )
