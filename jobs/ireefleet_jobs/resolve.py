"""From a submission to a job. All that can be refused without running anything is refused here."""

import math
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from typing import IO, Any

from ireefleet_jobs.comparison import Tolerance
from ireefleet_jobs.errors import SpecError, at, forgiving, suggest
from ireefleet_jobs.flags import check_flag, name_of, with_file
from ireefleet_jobs.frontends import SAVED_MODEL, check_content, frontend_of
from ireefleet_jobs.job import (
    Files,
    Job,
    JobCall,
    JobCase,
    JobLimits,
    JobProgram,
    JobTarget,
    Model,
    Parameters,
)
from ireefleet_jobs.run_flags import RunFlags
from ireefleet_jobs.spec import Call, Case, Program, Random, Submission, Target
from ireefleet_jobs.spellings import Translator
from ireefleet_jobs.targets import Aim
from ireefleet_jobs.tensors.sources import GivenTensor, GivenTensors, Opener, drawn
from ireefleet_jobs.tensors.spelling import read_archive, read_tensor
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_jobs.toolchains import Toolchain, is_release, release_named
from ireefleet_jobs.value import Digest

MAX_RESULTS = 250_000
MAX_VARIANTS = 256
_STREAMING = "--iree-execution-model=async-external"
_PARAMETER_FORMATS = ("irpa", "safetensors", "gguf")


def is_mlir_text(source: object) -> bool:
    return isinstance(source, str) and bool(re.search(r"\n|func\.func |^\s*module\b.*\{", source))


def split_source(source: str) -> tuple[str, str]:
    """The path and the `Name` of `file.py:Name`; the name is empty for other sources."""
    match = re.fullmatch(r"(.*\.py):([\w.]+)", source)
    return (match[1], match[2]) if match else (source, "")


@dataclass(frozen=True)
class Resolver:
    """Reads files only through `open`, by digest: a path in a submission is just a label."""

    submission: Submission
    open: Opener
    toolchain: str
    device_timeout: float
    known_flags: Callable[[], Collection[str]] | None = None
    """The names of the flags that the fleet's toolchain takes."""
    registered: Callable[[], Sequence[Toolchain]] | None = None

    def job(self) -> Job:
        spec = self.submission.spec
        if not spec.program:
            raise SpecError("a job needs a program. Add one with a source.", ("program",))
        variants = [math.prod(map(len, target.sweep)) for target in spec.target] or [1]
        results = sum(len(program.case) or 1 for program in spec.program) * sum(variants)
        if results > MAX_RESULTS:
            raise SpecError(
                f"it makes {results:,} results; the limit is {MAX_RESULTS:,}. Split it."
            )
        targets, programs = list[JobTarget](), []
        for index, target in enumerate(spec.target or (Target(),)):
            with at("target", index):
                targets += self._variants(target)
        _require_unique("target", names := [target.label for target in spec.target] or ["cpu"])
        for index, program in enumerate(spec.program):
            with at("program", index):
                programs.append(self._program(program, names))
        _require_unique("program", [program.name for program in programs])
        _require_baselines("target", names, [t.against for t in spec.target])
        _require_baselines("program", [p.name for p in programs], [p.against for p in programs])
        if any(t.variant for t in targets) and spec.has_baselines:
            raise SpecError("a job may have `sweep` or `against`, but not both. Split it.")
        return Job(
            name=spec.name or programs[0].name,
            priority=spec.priority,
            cache=spec.cache,
            import_only=spec.import_only,
            keep_outputs=spec.keep_outputs,
            targets=tuple(targets),
            programs=tuple(programs),
        ).timing_rivals()

    def _variants(self, target: Target) -> list[JobTarget]:
        if not target.sweep:
            return [self._target(target)]
        if not 0 < (count := math.prod(map(len, target.sweep))) <= MAX_VARIANTS:
            raise SpecError(
                f"it makes {count:,} variants, and may make 1 to {MAX_VARIANTS}.", ("sweep",)
            )
        variants = {}
        for choice in product(*target.sweep):
            flags = [flag for alternative in choice for flag in alternative]
            name = ",".join(flag.lstrip("-").removeprefix("iree-") for flag in flags) or "default"
            try:
                variants[name] = self._target(target.replace(flags=(*target.flags, *flags)))
            except SpecError as error:
                is_swept = error.place[0] == "flags" and int(error.place[1]) >= len(target.flags)
                raise SpecError(error.problem, ("sweep",) if is_swept else error.place) from None
        return [each.replace(variant=name) for name, each in variants.items()]

    def _toolchain(self, name: str | None) -> Toolchain:
        if name in (None, self.toolchain):
            return Toolchain(name=self.toolchain)
        assert name
        if is_release(name):
            return Toolchain(name=release_named(name))
        if self.registered is None:
            return Toolchain(name=name)
        if name not in (known := {each.name: each for each in self.registered()}):
            advice = suggest(name, known) if known else "See `ireefleet toolchain add`."
            raise ValueError(f"'{name}' is no version like 3.11.0, and is not registered. {advice}")
        return known[name]

    def _target(self, target: Target) -> JobTarget:
        files: Files = {}
        spellings = Translator()
        device = spellings.device(target.device)
        flags = self._flags(target.flags, spellings, files, beside=None)
        with at("toolchain"):
            toolchain = self._toolchain(target.toolchain)
        with at("run_flags"):
            running = RunFlags.parse(target.run_flags)
            if running.device:
                device = spellings.device(running.device)
                _require_runnable(device, flags)
        return JobTarget(
            name=target.label,
            device=device,
            arch=target.arch,
            flags=flags,
            stock=target.stock,
            thresholds=running.thresholds if target.stock or running.thresholds else None,
            files=files,
            on=target.on,
            compile_on=target.compile_on,
            spread=target.spread,
            run=target.run,
            toolchain=toolchain.name,
            wheels=toolchain.wheels,
            against=target.against,
            driver=spellings.driver,
            warnings=tuple(spellings.warnings),
            implied=not self.submission.spec.target,
        )

    def _program(self, program: Program, target_names: list[str]) -> JobProgram:
        if not isinstance(program.source, str):
            raise SpecError("this must be a path, or MLIR text.", ("source",))
        path, symbol = split_source(program.source)
        beside = posixpath.dirname(path)
        files: Files = {}
        model, parameters = Model(frontend="mlir", name=posixpath.basename(path), files={}), []
        with forgiving(program.keep_going) as problems:
            if not program.problem:
                for index, extra in enumerate(program.files):
                    with at("files", index):
                        self._lay(extra, files, beside)
                with at("source"):
                    model = self._model(path, symbol, files)
                parameters = list(self._parameters(program.parameters))
        if model.files:
            model = _with_tensorflow_options(model, program)
        if model.frontend != "mlir":  # Then they are the model's, and the compiler needs none.
            files = {}
        spellings = Translator()
        input_type = [f"--iree-input-type={program.input_type}"] if program.input_type else []
        for key in ("xfail", "skip", "targets"):
            _require_targets(key, getattr(program, key), target_names)
        cases = []
        for index, case in enumerate(program.case):
            with at("case", index):
                _require_targets("xfail", case.xfail, target_names)
                cases.append(self._case(case, program))
        _require_unique("case", [case.name for case in cases])
        settings = [each.benchmark for each in cases] or [program.benchmark]
        streaming = [_STREAMING] * any(each and each.mode == "streamed" for each in settings)
        limits = self.submission.spec.limits.model_dump(exclude_none=True)
        limits |= program.limits.model_dump(exclude_unset=True) if program.limits else {}
        return JobProgram(
            name=program.name
            or (posixpath.splitext(model.name)[0] if model.name in model.files else model.name),
            model=model,
            flags=self._flags([*program.flags, *input_type, *streaming], spellings, files, beside),
            files=files,
            parameters=tuple(parameters),
            skip=dict(program.skip),
            against=program.against,
            problem=program.problem or "".join(problems),
            cases=tuple(cases),
            benchmark=program.benchmark,
            xfail=program.xfail,
            targets=program.targets,
            tolerance=Tolerance(rtol=program.rtol, atol=program.atol),
            keep_ir=program.keep_ir,
            driver=spellings.driver,
            warnings=tuple(spellings.warnings),
            limits=JobLimits.model_validate({"device_timeout": self.device_timeout} | limits),
        )

    def _model(self, path: str, symbol: str, extra_files: Files) -> Model:
        files = dict(extra_files)
        name = self._lay(path, files, posixpath.dirname(path))
        is_folder = path not in self.submission.files
        main = f"{name}/{SAVED_MODEL}" if is_folder else name
        if main not in files:
            raise ValueError(f"{path} has no {SAVED_MODEL}, so it is no SavedModel. Name a model.")
        with self.open(files[main]) as file:
            frontend = "tensorflow" if is_folder else frontend_of(name).name
            check_content(main, file)
        if name.endswith(".py") and not symbol:
            raise ValueError(f"say which module of {name} to use, as in {name}:MyModule.")
        return Model(frontend=frontend, name=name, files=files, symbol=symbol)

    def _flags(
        self, flags: Sequence[str], spellings: Translator, files: Files, beside: str | None
    ) -> tuple[str, ...]:
        resolved = []
        for index, given in enumerate(flags):
            with at("flags", index):
                if flag := with_file(spellings.flag(given), lambda p: self._lay(p, files, beside)):
                    check_flag(flag)
                    self._require_known(name_of(flag))
                    resolved.append(flag)
        return tuple(resolved)

    def _require_known(self, flag: str) -> None:
        """Here, so that a typo is one message and not one for every program and target."""
        if self.known_flags is None or flag in self.known_flags():
            return
        if all(each.toolchain in (None, self.toolchain) for each in self.submission.spec.target):
            nearest = get_close_matches(flag, self.known_flags(), n=1, cutoff=0)[0]
            raise ValueError(f"IREE {self.toolchain} has no flag {flag}. The nearest is {nearest}.")

    def _lay(self, path: str, files: Files, beside: str | None) -> str:
        """Add a file or folder under a name that does not depend on where the project lies."""
        near = beside is not None and path.startswith(f"{beside}/")
        name = path.removeprefix(f"{beside}/") if near else f"files/{posixpath.basename(path)}"
        known = self.submission.files
        members = [path] if path in known else [p for p in known if p.startswith(f"{path}/")]
        for member in members or [path]:
            laid, digest = name + member.removeprefix(path), self._digest(member)
            if {"", ".", ".."} & set(laid.split("/")) or not laid.isprintable():
                raise ValueError(f"{member!r} is not a usable file name. Rename the file.")
            if files.setdefault(laid, digest) != digest:
                raise ValueError(f"two files would both be called {laid}. Rename one.")
        return name

    def _parameters(self, scopes: Mapping[str, Sequence[str]]) -> Iterable[Parameters]:
        for scope, paths in scopes.items():
            with at("parameters", scope):
                for path in paths:
                    format = path.rpartition(".")[2].lower()
                    if format not in _PARAMETER_FORMATS:
                        raise ValueError(f"{path} must end in .{', .'.join(_PARAMETER_FORMATS)}.")
                    yield Parameters(scope=scope, digest=self._digest(path), format=format)

    def _case(self, case: Case, program: Program) -> JobCase:
        if case.calls and (case.function or case.inputs is not None or case.expect is not None):
            raise SpecError("move function, inputs and expect into one of the calls.", ("calls",))
        calls, thresholds = [], None
        with forgiving(program.keep_going) as problems:
            for index, call in enumerate(() if case.problem else case.calls or (case,)):
                with at(*(("calls", index) if case.calls else ())):
                    calls.append(self._call(call))
            if case.run_flags is not None:
                with at("run_flags"):
                    thresholds = RunFlags.parse(case.run_flags, of_a_case=True).thresholds
        states_benchmark = "benchmark" in case.model_fields_set
        return JobCase(
            name=case.name,
            calls=tuple(calls) or (JobCall(function=case.function),),
            problem=case.problem or "".join(problems),
            tolerance=Tolerance(
                rtol=program.rtol if case.rtol is None else case.rtol,
                atol=program.atol if case.atol is None else case.atol,
                thresholds=thresholds,
            ),
            benchmark=case.benchmark if states_benchmark else program.benchmark,
            xfail=case.xfail,
        )

    def _call(self, call: Call) -> JobCall:
        with at("inputs"):
            inputs = self._tensors(call.inputs)
        with at("expect"):
            expect = self._tensors(call.expect)
        return JobCall(function=call.function, inputs=inputs, expect=expect)

    def _tensors(self, given: Any) -> GivenTensors | None:
        if given is None:
            return None
        by_name = isinstance(given, dict)
        if not by_name and len(given) == 1 and isinstance(given[0], str):
            archive = read_archive(given[0], self._find) or {}
            if len(archive) > 1:
                positional = all(re.fullmatch(r"arr_\d+", name) for name in archive)
                return tuple(archive.values()) if positional else dict(archive)
        tensors: dict[Any, GivenTensor] = {}
        for position, (key, value) in enumerate(given.items() if by_name else enumerate(given)):
            with at(key):
                if isinstance(value, Random):
                    seed = position if value.seed is None else value.seed
                    tensors[key] = drawn(
                        TensorType.parse(value.random), seed, value.low, value.high
                    )
                else:
                    tensors[key] = read_tensor(value, self._find)
        return tensors if by_name else tuple(tensors.values())

    def _digest(self, path: str) -> Digest:
        if path not in self.submission.files:
            raise ValueError(f"{path} holds no file that came with the job. Check the path.")
        return self.submission.files[path]

    def _find(self, path: str) -> tuple[Digest, IO[bytes]]:
        return self._digest(path), self.open(self._digest(path))


def _with_tensorflow_options(model: Model, program: Program) -> Model:
    options = {key: getattr(program, key) for key in ("import_type", "tags", "exported_names")}
    for key, value in options.items():
        if value and model.frontend != "tensorflow":
            raise SpecError(
                f"this is for TensorFlow models, and {model.name} is none. Remove it.", (key,)
            )
    return model.replace(**options)


def _require_runnable(device: str, flags: Sequence[str]) -> None:
    built_for = Aim.of(device, None, flags).backend.kind
    if built_for != device and (built_for, device) != ("vmvx", "cpu"):
        raise ValueError(
            f"--device is {device}, but the flags compile for {built_for}. Change one."
        )


def _require_unique(noun: str, names: Sequence[str | None]) -> None:
    seen = set()
    for index, name in enumerate(names):
        if name is not None and name in seen:
            raise SpecError(f"two {noun}s are called '{name}'. Give one a `name`.", (noun, index))
        seen.add(name)


def _require_baselines(noun: str, names: Sequence[str], baselines: Sequence[str | None]) -> None:
    free = dict.fromkeys(name for name, own in zip(names, baselines, strict=False) if not own)
    for index, baseline in enumerate(baselines):
        if baseline and baseline not in free:
            problem = f"'{baseline}' must be a {noun} that has no `against` itself."
            raise SpecError(f"{problem} {suggest(baseline, free)}", (noun, index, "against"))


def _require_targets(key: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise SpecError(f"there is no target '{name}'. {suggest(name, known)}", (key,))
