"""From a program as it is written to its model, its files and its cases."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence

from ireefleet_jobs.base.errors import SpecError, at, forgiving
from ireefleet_jobs.base.text import as_name
from ireefleet_jobs.iree.spellings import FlagTranslator
from ireefleet_jobs.resolve.cases import resolve_case
from ireefleet_jobs.resolve.context import ResolveContext
from ireefleet_jobs.resolve.job import (
    Files,
    JobLimits,
    JobProgram,
    Model,
    Parameters,
)
from ireefleet_jobs.resolve.names import require_targets, require_unique
from ireefleet_jobs.spec.frontends import (
    FRONTENDS,
    SAVED_MODEL,
    check_content,
    frontend_of,
    name_for,
    split_source,
)
from ireefleet_jobs.spec.job_spec import SETTINGS_OF_A_JOB_OR_PROGRAM, Program
from ireefleet_jobs.tensors.comparison import Tolerance

_PARAMETER_FORMATS = ("irpa", "safetensors", "gguf")


def resolve_program(
    context: ResolveContext, program: Program, target_names: list[str]
) -> JobProgram:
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
                    context.uploads.lay(extra, files, beside)
            with at("source"):
                model = _model(context, path, symbol, files, program.frontend)
            parameters = list(_parameters(context, program.parameters))
    if model.files:
        model = _with_tensorflow_options(model, program)
    if model.frontend != "mlir":  # Then they are the model's, and the compiler needs none.
        files = {}
    spellings = FlagTranslator()
    input_type = [f"--iree-input-type={program.input_type}"] if program.input_type else []
    for key in ("xfail", "skip", "targets"):
        require_targets(key, getattr(program, key), target_names)
    cases = []
    for index, case in enumerate(program.case):
        with at("case", index):
            require_targets("xfail", case.xfail, target_names)
            cases.append(resolve_case(context.uploads, case, program))
    require_unique("case", [case.name for case in cases])
    limits = context.submission.spec.limits.model_dump(exclude_none=True)
    limits |= program.limits.model_dump(exclude_unset=True) if program.limits else {}
    stem = posixpath.splitext(model.name)[0] if model.name in model.files else model.name
    return JobProgram(
        name=program.name or as_name(stem),
        path=program.source,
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
        tolerance=Tolerance(rtol=program.rtol, atol=program.atol),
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
        return _saved_model(context, path, name, files, stated)
    with context.open(files[name]) as file:
        if stated:
            digest, name = files.pop(name), name_for(FRONTENDS[stated], name, file.read(512))
            files[name] = digest
            file.seek(0)
        frontend = frontend_of(name).name
        check_content(name, file)
    if name.endswith(".py") and not symbol:
        raise ValueError(f"say which module of {name} to use, as in {name}:MyModule.")
    return Model(frontend=frontend, name=name, files=files, symbol=symbol)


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
