"""From what a user hands over (job files, models, specs) to one checked submission."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import filterfalse, groupby
from pathlib import Path
from typing import cast

from ireefleet.packing import Packer
from ireefleet.suites.config import Config, locating, with_configs
from ireefleet.suites.discovery import default_name, spec_of_models
from ireefleet_jobs import jobfile
from ireefleet_jobs.errors import RequestError, SpecError
from ireefleet_jobs.jobfile import JobFile
from ireefleet_jobs.resolve import Resolver
from ireefleet_jobs.selection import parse_selection
from ireefleet_jobs.spec import JobSpec, Limits, Submission, Target
from ireefleet_jobs.text import is_unicode

Source = JobSpec | str | os.PathLike[str]
Adjust = Callable[[JobSpec], JobSpec]


def is_job_file(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and str(source).lower().endswith(jobfile.SUFFIXES)


@dataclass(frozen=True)
class Part:
    """One job file or spec, or all the models and folders together."""

    spec: JobSpec
    file: JobFile | None = None

    @property
    def base(self) -> Path:
        return self.file.path.parent if self.file else Path()

    def locating(self) -> AbstractContextManager[None]:
        return self.file.locating() if self.file else nullcontext()


def read_parts(sources: Sequence[Source], *, has_configs: bool) -> list[Part]:
    parts = []
    for is_spec, group in groupby(sources, lambda s: isinstance(s, JobSpec) or is_job_file(s)):
        if not is_spec:
            parts.append(Part(spec_of_models(list(group), has_configs=has_configs)))
        for source in group if is_spec else ():
            file = None if isinstance(source, JobSpec) else JobFile.read(Path(source))
            parts.append(Part(file.spec() if file else cast(JobSpec, source), file))
    return parts


@dataclass
class Preparation:
    """Sources as one submission. What is wrong with it is placed in the file that it came from."""

    sources: Sequence[Source]
    packer: Packer
    adjust: Adjust | None = None
    config_paths: Sequence[str | os.PathLike[str]] = ()
    select: str | None = None

    def __post_init__(self) -> None:
        self._configs = [Config.read(Path(path)) for path in self.config_paths]
        parts = read_parts(self.sources, has_configs=bool(self._configs))
        self._parts = [self._packed(part) for part in parts]
        if path := next(filterfalse(is_unicode, self.packer.files), None):
            raise RequestError(f"The path {path!a} is not UTF-8. Rename it, or set PYTHONUTF8=1.")
        if self.select:
            self._parts = [part for part in self._parts if part.spec.program]
            if not self._parts:
                raise RequestError(f"No case matches -k {self.select!r}. Widen it.")
        self.submission = Submission(
            spec=_merge([p.spec for p in self._parts]), files=self.packer.files
        )

    def check(self, *, with_flags: bool) -> None:
        """Flags are left to a server, whose toolchain may not be this machine's."""
        from ireefleet_workers.software import installed_toolchain, known_flags

        toolchain, flags = (
            (installed_toolchain().version, known_flags) if with_flags else ("", None)
        )
        for part in self._parts:
            with part.locating(), locating(self._configs):
                own = self.submission.replace(spec=part.spec)
                Resolver(own, self.packer.open, toolchain, 0, flags).job()

    @contextmanager
    def placing_problems(self, *, with_flags: bool) -> Iterator[None]:
        """The fleet knows a problem's place only in the merged spec, so find it again here."""
        try:
            with (
                locating(self._configs),
                self._parts[0].locating() if len(self._parts) == 1 else nullcontext(),
            ):
                yield
        except SpecError as error:
            if not error.origin:
                self.check(with_flags=with_flags)
            raise

    def _packed(self, part: Part) -> Part:
        spec = with_configs(part.spec, self._configs, part.base) if self._configs else part.spec
        with part.locating(), locating(self._configs):
            spec = self.adjust(spec) if self.adjust else spec
            if self.select:
                spec = _selected(spec, self.select)
            return Part(self.packer.pack(spec, part.base), part.file)


def _selected(spec: JobSpec, expression: str) -> JobSpec:
    try:
        selects = parse_selection(expression)
    except ValueError as error:
        raise SpecError(str(error), origin="-k") from None
    programs = []
    for program in spec.program:
        name = default_name(program)
        cases = tuple(c for c in program.case if selects(f"{name}/{c.name or c.function or ''}"))
        if cases or (not program.case and selects(name)):
            programs.append(program.replace(case=cases))
    return spec.replace(program=tuple(programs))


def _merge(specs: Sequence[JobSpec]) -> JobSpec:
    """One job in which each program keeps the targets and the limits of its own spec."""
    if not specs:
        raise RequestError("There is nothing to submit. Give a job file or a model.")
    if len(specs) == 1:
        return specs[0]
    targets: dict[str, Target] = {}
    programs = []
    for spec in specs:
        own = spec.target or (Target(),)
        for target in own:
            if targets.setdefault(target.label, target) != target:
                raise SpecError(
                    f"two sources have different targets called '{target.label}'. Rename one."
                )
        for program in spec.program:
            limits = spec.limits.model_dump(exclude_unset=True)
            limits |= program.limits.model_dump(exclude_unset=True) if program.limits else {}
            names = program.targets or tuple(target.label for target in own)
            programs.append(program.replace(targets=names, limits=Limits(**limits)))
    return specs[0].replace(
        limits=Limits(),
        cache=all(spec.cache for spec in specs),
        target=tuple(targets.values()),
        program=tuple(programs),
    )
