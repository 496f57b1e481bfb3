"""The step `import`: turn a model into the compiler's input, and find its functions."""

from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.devices.inventory import CodeTarget
from ireefleet_jobs.iree.toolchains import Toolchain
from ireefleet_jobs.protocol.answers import Answer
from ireefleet_jobs.protocol.calls import PinnedFunction
from ireefleet_jobs.protocol.requests import Request
from ireefleet_jobs.resolve.job import Model, Parameters
from ireefleet_jobs.spec.frontends import Route
from ireefleet_jobs.tensors.signatures import Function


class Imported(Answer):
    functions: tuple[Function, ...] = ()
    element_types: frozenset[str] = frozenset()
    """Of every value in the module, to tell whether a demotion touches it."""
    name: str = ""
    digest: Digest = ""
    """The compiler's input, or the ready module."""
    size: int = 0
    saved: Model | None = None
    """The one copy of a model built by code, which may draw other weights each time it runs."""
    code: tuple[CodeTarget, ...] = ()
    route: str = ""
    """What the frontend did, in words."""
    parameters: tuple[Parameters, ...] = ()


class ImportRequest(Request):
    step = Step.IMPORT
    answer_type = Imported
    rank = 4

    model: Model
    route: Route
    pins: tuple[PinnedFunction, ...]
    as_text: bool
    keep_dialect: bool
    decompose: tuple[str, ...] = ()
    """Operations, such as `aten.diff`, that the framework is to write as simpler ones."""

    def uses(self, toolchain: Toolchain) -> bool:
        """A build folder has no importers. A ready module needs none, only its reader."""
        return not toolchain.build or self.model.frontend == "vmfb"

    def own_inputs(self) -> set[Digest]:
        return set(self.model.files.values())
