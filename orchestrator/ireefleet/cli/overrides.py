"""What the command line's options change in a job."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ireefleet.client.fleet import Fleet
from ireefleet.client.handle import JobHandle
from ireefleet.submission.sources import is_job_file
from ireefleet.submission.suites.discovery import default_name
from ireefleet_jobs.base.errors import Place, RequestError, SpecError, at
from ireefleet_jobs.iree.flags import split_flags
from ireefleet_jobs.resolve.target_names import with_only_targets
from ireefleet_jobs.spec.job_spec import Benchmark, Case, JobSpec, Program, Target
from ireefleet_jobs.timing.comparison_jobs import with_versions

_OPTION_OF_KEY = {
    "inputs": "--input",
    "expect": "--expect",
    "flags": "--flag",
    "target": "--target",
}
_KEYS_OF_OPTIONS = (
    *("rtol", "atol", "keep_ir", "tags", "exported_names", "import_type", "input_type"),
    *("function", "name", "priority", "toolchain", "threads", "time", "threshold"),
    *("accept", "reference", "frontend"),
)


@dataclass(frozen=True)
class Overrides:
    targets: Sequence[str] = ()
    configs: Sequence[Path] = ()
    select: str | None = None
    function: str | None = None
    inputs: Sequence[str] | None = None
    expect: Sequence[str] | None = None
    flags: Sequence[str] = ()
    program: Mapping[str, Any] = field(default_factory=dict)
    """Keys of a program, where None leaves the job's own value."""
    toolchains: Sequence[str] = ()
    flag_sets: Sequence[str] = ()
    benchmark: Mapping[str, Any] | None = None
    """The settings to replace. With any, even none, every case is timed."""
    compares: bool = False
    emulate: bool = False
    compile_only: bool = False
    import_only: bool = False
    keep_outputs: bool = False
    no_cache: bool = False
    name: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    priority: int | None = None

    def submit(self, fleet: Fleet, sources: Sequence[str], *, detach: bool = False) -> JobHandle:
        with self.applied_to(sources) as options:
            return fleet.submit(*sources, **options, detach=detach)

    @contextmanager
    def applied_to(self, sources: Sequence[str]) -> Iterator[dict[str, Any]]:
        """The options for `Fleet.submit`. A problem in the block is put down to its option."""
        if self._states_a_case and any(map(is_job_file, sources)):
            raise RequestError(
                "--function, --input and --expect go with a model. A job file has cases."
            )
        if self.benchmark is not None and (self.compile_only or self.import_only):
            raise RequestError(
                "--benchmark needs to run the program. Drop it, or the --…-only option."
            )
        try:
            yield {"configs": self.configs, "select": self.select, "adjust": self._apply}
        except SpecError as error:
            if error.origin:
                raise
            raise SpecError(error.problem, origin=_option_at(error.place)) from None

    def require_lists(self, sources: Sequence[str]) -> None:
        if not self.configs and not any(map(is_job_file, sources)):
            raise RequestError("--update-expected rewrites a job file or a --config. Give one.")

    @property
    def changes_more_than_timing(self) -> bool:
        others = (value for key, value in vars(self).items() if key not in ("benchmark", "program"))
        return any(others) or any(value is not None for value in self.program.values())

    @property
    def _states_a_case(self) -> bool:
        return bool(self.function or self.inputs or self.expect)

    def _apply(self, spec: JobSpec) -> JobSpec:
        with at("target"):
            targets = [self._target(text, spec.target) for text in self.targets]
        if self.configs or not targets:
            targets = [*spec.target, *(each for each in targets if each not in spec.target)]
        if self.compile_only:
            targets = [target.replace(run=False) for target in targets or [Target()]]
        if self.emulate:
            targets = [target.replace(emulate=True) for target in targets or [Target()]]
        if len(self.toolchains) == 1:
            chosen = Target(toolchain=self.toolchains[0]).toolchain
            targets = [target.replace(toolchain=chosen) for target in targets or [Target()]]
        programs = [self._program(program, targets) for program in spec.program]
        priority = spec.priority if self.priority is None else self.priority
        checked = JobSpec(name=self.name or spec.name, priority=priority, program=())
        spec = spec.replace(
            name=checked.name,
            labels={**spec.labels, **self.labels},
            priority=checked.priority,
            cache=spec.cache and not self.no_cache,
            import_only=spec.import_only or self.import_only,
            keep_outputs=spec.keep_outputs or self.keep_outputs,
            target=tuple(targets),
            program=tuple(program for program in programs if program),
        )
        return self._with_rivals(spec)

    def _timed(self, own: Benchmark | None) -> Benchmark:
        return Benchmark.of(
            {**(own.model_dump(exclude_unset=True) if own else {}), **(self.benchmark or {})}
        )

    def _with_rivals(self, spec: JobSpec) -> JobSpec:
        """Whatever there are several of is timed against the first."""
        flag_sets = ["", *self.flag_sets][-max(2, len(self.flag_sets)) :]
        if self.flag_sets and len(self.toolchains) > 1:
            raise RequestError("Compare either toolchains or flag sets, not both at once.")
        if len(self.toolchains) > 1:
            return with_versions(spec, _by_name([(t, {"toolchain": t}) for t in self.toolchains]))
        if self.flag_sets:
            names = [re.sub(r"--(iree-)?", "", each)[:100] or "default" for each in flag_sets]
            return with_versions(
                spec, _by_name([(n, {"flags": [f]}) for n, f in zip(names, flag_sets, strict=True)])
            )
        if not self.compares or spec.has_baselines:
            return spec
        if len(spec.target) > 1:
            first, *others = spec.target
            return spec.replace(target=(first, *(t.replace(against=first.label) for t in others)))
        if len(spec.program) == 2:
            before, after = spec.program
            return spec.replace(program=(before, after.replace(against=default_name(before))))
        raise RequestError(
            "There is nothing to compare. Give two jobs or two models, or one model with two of "
            "--target, --toolchain or --flag-set."
        )

    @staticmethod
    def _target(text: str, stated: Sequence[Target]) -> Target:
        """One of the job file's own targets by name, or else DEVICE[:ARCH]."""
        device, _, arch = text.partition(":")
        named = [target for target in stated if target.label == text]
        return named[0] if named else Target(device=device, arch=arch or None)

    def _program(self, program: Program, targets: Sequence[Target]) -> Program | None:
        if stated := {key: value for key, value in self.program.items() if value is not None}:
            program = Program.of(
                {key: getattr(program, key) for key in program.model_fields_set} | stated
            )
        is_given = {
            "priority": self.priority is not None,
            "cache": self.no_cache,
            "import_only": self.import_only,
            "keep_outputs": self.keep_outputs,
        }
        own = (key for key in is_given if is_given[key] and getattr(program, key) is not None)
        program = program.replace(**dict.fromkeys(own))  # The option holds for the whole job.
        cases = program.case
        if self._states_a_case:
            cases = (
                Case(
                    function=self.function, inputs=_named(self.inputs), expect=_named(self.expect)
                ),
            )
        if self.benchmark is not None:
            cases = tuple(
                c.replace(benchmark=self._timed(c.benchmark or program.benchmark)) for c in cases
            )
            program = program.replace(benchmark=self._timed(program.benchmark))
        program = program.replace(case=cases)
        if self.targets:  # What the file says of targets that are no longer there falls away.
            names = {target.label for target in targets}
            if program.targets and names.isdisjoint(program.targets):
                return None
            program = with_only_targets(program, names)
        with at("flags"):
            return program.replace(flags=(*program.flags, *split_flags(self.flags)))


def _by_name(versions: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Mapping[str, Any]]:
    named: dict[str, Mapping[str, Any]] = {}
    for name, keys in versions:
        named[f"{name}#{len(named) + 1}" if name in named else name] = keys
    return named


def _named(tensors: Sequence[str] | None) -> object:
    """`NAME:TENSOR` gives a tensor by name."""
    named = [re.fullmatch(r"([^=@]+):(.+)", text, re.DOTALL) for text in tensors or ()]
    if any(named) and not all(named):
        raise SpecError("give every tensor by name, as NAME:TENSOR, or none.")
    return {match[1]: match[2] for match in named if match} or tensors


def _option_at(place: Place) -> str:
    renamed = [option for key, option in _OPTION_OF_KEY.items() if key in place]
    same = [f"--{key.replace('_', '-')}" for key in _KEYS_OF_OPTIONS if key in place]
    return next(iter(renamed + same), "")
