"""Turn a model into the compiler's input, and find its functions."""

from pathlib import Path

from ireefleet_jobs.answers import Imported
from ireefleet_jobs.job import Parameters
from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.tasks import ImportRequest
from ireefleet_workers.children.watchdog import TaskFailedError, failed
from ireefleet_workers.diagnostics import framework_problem
from ireefleet_workers.frontends import DIALECT_FOLDER, PARAMETER_SCOPE
from ireefleet_workers.runner.wire import Header
from ireefleet_workers.steps.attempt import Attempt
from ireefleet_workers.steps.compile import describe_module


def import_model(request: ImportRequest, attempt: Attempt) -> Imported:
    model = request.model
    folder = attempt.lay_out(model.files, "source")
    if model.frontend == "vmfb":
        module = describe_module(folder / model.name, attempt)
        return Imported(
            name=model.name, digest=module.digest, functions=module.functions, code=module.code
        )

    out = attempt.scratch / "out"
    out.mkdir()
    attempt.command = (
        f"import {model.name} with the {model.frontend} frontend, {request.route} route"
    )

    def ask(op: str, *, repeatable: bool = False, **more: object) -> Header:
        header = {"op": op, "model": model.model_dump(), "folder": str(folder), "out": str(out)}
        reply, _ = attempt.ask(model.frontend, attempt.allowance("The importer"), header | more)
        if "error" in reply:
            raise failed(Outcome.ERROR, framework_problem(reply["error"]), repeatable=repeatable)
        return reply

    # Each stage is a request of its own, so that what one found outlives a crash in the next.
    found = Imported()
    try:
        if saved := ask("save")["saved"]:
            folder, model = out, model.replace(name=saved, symbol="")
            found = found.replace(saved=model.replace(files=attempt.keep_all(out, saved)))
        found = found.replace(functions=_functions(ask("signatures", repeatable=True)))
        wanted = request.model_dump(include={"route", "pins", "as_text"})
        made = ask("convert", repeatable=True, **wanted)
        found = found.replace(
            name=Path(made["path"]).name, digest=attempt.keep_copy(Path(made["path"]))
        )
        found = found.replace(size=attempt.made[found.digest])
        read = ask("describe", repeatable=True, path=made["path"])
    except TaskFailedError as error:
        return found.replace(failure=error.failure, files=attempt.keep_all(out, DIALECT_FOLDER))

    files = attempt.keep_all(out, DIALECT_FOLDER) if request.keep_dialect else {}
    if made["parameters"]:
        archive = files[f"parameters/{PARAMETER_SCOPE}.irpa"] = attempt.keep(
            Path(made["parameters"])
        )
        found = found.replace(
            parameters=(Parameters(scope=PARAMETER_SCOPE, digest=archive, format="irpa"),)
        )
    steps = "; ".join(made["steps"]) or "imported as it is"
    return found.replace(
        functions=_functions(read) if request.pins else found.functions or _functions(read),
        element_types=frozenset(read["element_types"]),
        route="" if model.frontend == "mlir" else f"{model.frontend}: {steps}",
        files=files,
        warnings=tuple(made["warnings"]),
    )


def _functions(reply: Header) -> tuple[Function, ...]:
    return tuple(Function.model_validate(each) for each in reply["functions"])
