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
    """The toolchain, if no node has it as its own. `compiler` is then empty, and so is `toolchain`,
    except for a build folder: there it is the installed release, whose importers are used."""

    @property
    def frontend(self) -> Frontend:
        return FRONTENDS[self.program.model.frontend]

    @property
    def runtime(self) -> dict[str, str]:
        """Any build of the toolchain will do: that for another CPU has another fingerprint."""
        return {} if self.on_demand else dict.fromkeys(self.toolchain, "")

    @property
    def compiler_needs(self) -> Needs:
        on = tuple(self.target.compile_on.items())
        return Needs(software=tuple(self.compiler.items()), on=on)

    def needs_of(self, compiled: Compiled) -> Needs:
        """The module's own word on what it runs on; one with no kernels has none to give."""
        built_for = self.program.compile_target_for(self.target)
        kind, machine = built_for.backend.kind, built_for.backend.machine_of(built_for.arch or "")
        code = sorted(compiled.code, key=lambda code: code.kind != kind)
        return Needs(
            software=tuple(self.runtime.items()),
            code=code[0] if code else CodeTarget(kind=kind, machine=machine),
            on=tuple(self.target.on.items()),
            may_emulate=self.target.emulate,
        )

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
        if self.on_demand and request.uses(self.on_demand):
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
