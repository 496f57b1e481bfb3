"""From a program as it is written to its model, its files and its cases."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence

from ireefleet_jobs.base.errors import SpecError, at, forgiving
from ireefleet_jobs.base.text import as_name, encoding_of
from ireefleet_jobs.iree.spellings import FlagTranslator
from ireefleet_jobs.resolve.cases import (
    input_types_of,
    resolve_accept,
    resolve_case,
    stated_input_types,
)
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import (
    Files,
    JobLimits,
    JobProgram,
    Model,
    Parameters,
)
from ireefleet_jobs.resolve.names import require_targets, require_unique
from ireefleet_jobs.resolve.references import resolve_reference
from ireefleet_jobs.spec.frontends import (
    FRONTENDS,
    HUB_CONFIG,
    SAVED_MODEL,
    check_content,
    frontend_of,
    frontend_of_code,
    name_for,
    split_source,
)
from ireefleet_jobs.spec.job_spec import SETTINGS_OF_A_JOB_OR_PROGRAM, Program
from ireefleet_jobs.tensors.comparison import Tolerance

_PARAMETER_FORMATS = ("irpa", "safetensors", "gguf")
_LIT_HEAD = 64 << 10
_LIT_RUN = re.compile(r"^[ \t\ufeff]*//[ \t]*RUN:", re.MULTILINE)
_LIT_CHECK = re.compile(r"FileCheck|--expected_output|//[ \t]*CHECK")


def resolve_program(
    context: ResolveContext, program: Program, target_names: list[str]
) -> JobProgram:
    if not isinstance(program.source, str):
        raise SpecError("this must be a path, or MLIR text.", ("source",))
    path, symbol = split_source(program.source)
    beside = posixpath.dirname(path)
    files: Files = {}
    model, parameters = Model(frontend="mlir", name=posixpath.basename(path), files={}), []
    reference = None
    with forgiving(program.keep_going) as problems:
        if not program.problem:
            for index, extra in enumerate(program.files):
                with at("files", index):
                    context.uploads.lay(extra, files, beside)
            with at("source"):
                model = _model(context, path, symbol, files, program.frontend)
            parameters = list(_parameters(context, program.parameters))
            reference = resolve_reference(context, program.reference, program)
    if model.files:
        model = _with_tensorflow_options(model, program)
    if model.frontend != "mlir":  # Then they are the model's, and the compiler needs none.
        files = {}
    spellings = FlagTranslator()
    input_type = [f"--iree-input-type={program.input_type}"] if program.input_type else []
    for key in ("xfail", "skip", "golden_times", "targets"):
        require_targets(key, getattr(program, key), target_names)
    cases = []
    for index, case in enumerate(program.case):
        with at("case", index):
            require_targets("xfail", case.xfail, target_names)
            cases.append(resolve_case(context, case, program))
    if model.frontend == "hf" or (model.symbol and FRONTENDS[model.frontend].is_traced):
        stated = stated_input_types(program)
        with at("case"):
            calls = (call for case in cases for call in case.calls)
            model = model.replace(input_types=input_types_of(calls, stated))
    require_unique("case", [case.name for case in cases])
    limits = context.submission.spec.limits.model_dump(exclude_none=True)
    limits |= program.limits.model_dump(exclude_unset=True) if program.limits else {}
    stem = posixpath.splitext(model.name)[0] if model.name in model.files else model.name
    return JobProgram(
        name=program.name or as_name(stem),
        path=re.sub(r"@\w+", "", program.origin) or program.source,
        settings=program.model_dump(include={*SETTINGS_OF_A_JOB_OR_PROGRAM}, exclude_none=True),
        model=model,
        flags=context.flags([*program.flags, *input_type], spellings, files, beside),
        files=files,
        parameters=tuple(parameters),
        skip=dict(program.skip),
        against=program.against,
        problem=program.problem or "".join(problems),
        cases=tuple(cases),
        benchmark=program.benchmark,
        xfail=program.xfail,
        targets=program.targets,
        tolerance=Tolerance(
            rtol=program.rtol, atol=program.atol, accept=resolve_accept(program.accept)
        ),
        reference=reference,
        golden_times=program.golden_times,
        origin=program.origin,
        has_lit_checks=not cases and _has_lit_checks(context, model),
        keep_ir=program.keep_ir,
        driver=spellings.driver,
        warnings=tuple(spellings.warnings),
        limits=JobLimits.model_validate({"device_timeout": context.device_timeout} | limits),
    ).ready_to_stream()


def _model(
    context: ResolveContext, path: str, symbol: str, extra_files: Files, stated: str | None
) -> Model:
    files = dict(extra_files)
    name = context.uploads.lay(path, files, posixpath.dirname(path))
    if path not in context.submission.files:
        if f"{name}/{HUB_CONFIG}" in files and f"{name}/{SAVED_MODEL}" not in files:
            if stated not in (None, "hf"):
                raise ValueError(f"{path} is a Hugging Face model. Drop `frontend`.")
            return Model(frontend="hf", name=name, files=files)
        return _saved_model(context, path, name, files, stated)
    if stated == "hf":
        raise ValueError(f"a Hugging Face model is a folder with a {HUB_CONFIG}. Name that folder.")
    with context.open(files[name]) as file:
        if stated:
            digest, name = files.pop(name), name_for(FRONTENDS[stated], name, file.read(512))
            files[name] = digest
            file.seek(0)
        frontend = stated or frontend_of(name).name
        check_content(name, file)
    if name.endswith(".py") and not stated:
        frontend = frontend_of_code(_scripts(context, name, files))
    if name.endswith(".py") and not symbol:
        raise ValueError(f"say which module of {name} to use, as in {name}:MyModule.")
    return Model(frontend=frontend, name=name, files=files, symbol=symbol)


def _has_lit_checks(context: ResolveContext, model: Model) -> bool:
    """Whether it is a test for LLVM's lit that states results. Those say so at their start."""
    if model.frontend != "mlir" or not model.main_digest:
        return False
    with context.open(model.main_digest) as file:
        head = file.read(_LIT_HEAD)
    text = head.decode(encoding_of(head), errors="replace")
    return bool(_LIT_RUN.search(text) and _LIT_CHECK.search(text))


def _scripts(context: ResolveContext, first: str, files: Files) -> Iterable[bytes]:
    for name in (first, *(each for each in files if each.endswith(".py"))):
        with context.open(files[name]) as file:
            yield file.read(1 << 20)


def _saved_model(
    context: ResolveContext, path: str, name: str, files: Files, stated: str | None
) -> Model:
    if (graph := f"{name}/{SAVED_MODEL}") not in files:
        raise ValueError(f"{path} has no {SAVED_MODEL}, so it is no SavedModel. Name a model.")
    if stated not in (None, "tensorflow"):
        raise ValueError(f"{path} is a SavedModel, which {stated} does not read. Drop `frontend`.")
    with context.open(files[graph]) as file:
        check_content(graph, file)
    return Model(frontend="tensorflow", name=name, files=files)


def _parameters(
    context: ResolveContext, scopes: Mapping[str, Sequence[str]]
) -> Iterable[Parameters]:
    for scope, paths in scopes.items():
        with at("parameters", scope):
            for path in paths:
                format = path.rpartition(".")[2].lower()
                if format not in _PARAMETER_FORMATS:
                    raise ValueError(f"{path} must end in .{', .'.join(_PARAMETER_FORMATS)}.")
                yield Parameters(scope=scope, digest=context.uploads.digest(path), format=format)


def _with_tensorflow_options(model: Model, program: Program) -> Model:
    options = {key: getattr(program, key) for key in ("import_type", "tags", "exported_names")}
    for key, value in options.items():
        if value and model.frontend != "tensorflow":
            raise SpecError(
                f"this is for TensorFlow models, and {model.name} is none. Remove it.", (key,)
            )
    return model.replace(**options)
