"""Turn a model into the compiler's input, and find its functions."""

from pathlib import Path

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.steps.importing import Imported, ImportRequest
from ireefleet_jobs.resolve.job import Parameters
from ireefleet_jobs.spec.frontends import FRONTENDS
from ireefleet_jobs.tensors.signatures import Function, is_internal, parse_arguments
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.attempts.compiler import describe_module
from ireefleet_workers.children.watchdog import TaskFailedError
from ireefleet_workers.frontends import DIALECT_FOLDER, PARAMETER_SCOPE
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.steps.model_reader import ModelReader

_NOT_TENSORS = "it takes or gives something other than tensors"


def run(request: ImportRequest, attempt: Attempt) -> Imported:
    model = request.model
    if model.frontend == "vmfb":
        folder = attempt.lay_out(model.files, "source")
        module = describe_module(folder / model.name, attempt)
        return Imported(
            name=model.name, digest=module.digest, functions=module.functions, code=module.code
        )

    attempt.command = (
        f"import {model.name} with the {model.frontend} frontend, {request.route} route"
    )

    # Each stage is a request of its own, so that what one found outlives a crash in the next.
    found, importer = Imported(), ModelReader(model, attempt)
    try:
        if FRONTENDS[model.frontend].extra:  # Only a framework has anything to say to these two.
            # Users' code may depend on anything, such as a download, so its failure is not cached.
            if saved := importer.ask("save", Fault.REFUSED)["saved"]:
                path = importer.out / (saved := Path(saved).name)
                files = attempt.keep_all(importer.out, saved) or {saved: attempt.keep(path)}
                model = model.replace(name=saved, symbol="", files=files, input_types=())
                found, importer = found.replace(saved=model), ModelReader(model, attempt)
            declared = importer.ask("signatures")["functions"]
            found = found.replace(functions=tuple(map(Function.model_validate, declared)))
            if found.functions and all(each.defect for each in found.functions):
                defect = Failure.of(Fault.DIAGNOSTIC, found.functions[0].defect, _NOT_TENSORS)
                return found.replace(failure=defect)
        asked = request.model_dump(include={"route", "pins", "as_text", "decompose"})
        made = importer.ask("convert", **asked)
        found = found.replace(name=Path(made["path"]).name, digest=attempt.keep(Path(made["path"])))
        found = found.replace(size=attempt.made[found.digest])
        read = importer.ask("describe", path=made["path"])
    except TaskFailedError as error:
        if not error.failure.is_programs:
            raise
        return found.replace(
            failure=error.failure, files=attempt.keep_all(importer.out, DIALECT_FOLDER)
        )
    files = attempt.keep_all(importer.out, DIALECT_FOLDER) if request.keep_dialect else {}
    if made["parameters"]:
        archive = files[f"parameters/{PARAMETER_SCOPE}.irpa"] = attempt.keep(
            Path(made["parameters"])
        )
        found = found.replace(
            parameters=(Parameters(scope=PARAMETER_SCOPE, digest=archive, format="irpa"),)
        )
    steps = "; ".join(made["steps"]) or "imported as it is"
    functions = _functions(read) if request.pins else found.functions or _functions(read)
    if model.frontend != "mlir":  # Whoever writes MLIR has chosen the expected values too.
        functions = tuple(_with_precisions(each, read) for each in functions)
    return found.replace(
        functions=functions,
        element_types=frozenset(read["element_types"]),
        route="" if model.frontend == "mlir" else f"{model.frontend}: {steps}",
        files=files,
        warnings=tuple(made["warnings"]),
    )


def _with_precisions(function: Function, described: Header) -> Function:
    narrow: list[str] = next(
        (f["computed_in"] for f in described["functions"] if f["name"] == function.name), []
    )
    if not any(narrow) or len(narrow) != len(function.outputs):
        return function
    outputs = (
        each.replace(computed_in=name)
        if each.type and each.type.dtype.name in ("f32", "f64")
        else each
        for each, name in zip(function.outputs, narrow, strict=True)
    )
    return function.replace(outputs=tuple(outputs))


def _functions(described: Header) -> tuple[Function, ...]:
    return tuple(
        Function(
            name=each["name"],
            inputs=parse_arguments(each["inputs"]),
            outputs=parse_arguments(each["outputs"]),
            assertions=each["assertions"],
            has_loop=each["has_loop"],
        )
        for each in described["functions"]
        if not is_internal(each["name"])
    )
