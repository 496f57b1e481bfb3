"""The child that reads one model, with the model's files laid out for it."""

from collections.abc import Sequence

from ireefleet_jobs.base.faults import Fault
from ireefleet_jobs.resolve.job import Model
from ireefleet_workers.attempts.attempt import Attempt
from ireefleet_workers.base.diagnostics import framework_problem
from ireefleet_workers.children.watchdog import failed
from ireefleet_workers.runner.wire import Header, Payload


class ModelReader:
    def __init__(self, model: Model, attempt: Attempt) -> None:
        self._model, self._attempt = model, attempt
        self._child = attempt.frontend(model, with_toolchain=True)
        folder = attempt.folder_of(self._child)
        self._source, self.out = attempt.lay_out(model.files, folder / "source"), folder / "out"
        self.out.mkdir()

    def ask(
        self,
        op: str,
        refusal: Fault = Fault.DIAGNOSTIC,
        payloads: Sequence[Payload] = (),
        **more: object,
    ) -> Header:
        places = {"folder": str(self._source), "out": str(self.out)}
        request = {"op": op, "model": self._model.model_dump(), **places, **more}
        limits = self._attempt.child_limits("The importer")
        reply, _ = self._attempt.ask(self._child, limits, request, payloads)
        if "error" in reply:
            raise failed(refusal, framework_problem(reply["error"]))
        return reply
