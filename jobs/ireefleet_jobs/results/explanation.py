"""What `explain` is asked, and what it answers."""

from pydantic import Field

from ireefleet_jobs.base.value import Digest, Value
from ireefleet_jobs.spec.fields import Duration, Spec


class ExplainSettings(Spec):
    reference: str
    """A result's id, or a job."""
    text: str = ""
    """Of a job: only the results whose names have this text."""
    budget: Duration = Field(default=300, gt=0)


class Culprit(Value):
    """An operation that is at fault."""

    op: str
    name: str
    location: str
    message: str = ""


class Drift(Value):
    """An operation at which the error that rounding has built up grows."""

    op: str
    name: str
    location: str
    error: float


class Neighbourhood(Value):
    """A culprit, between the operations that feed it and those that use it."""

    before: list[Culprit]
    culprit: Culprit
    after: list[Culprit]


class ErrorPoint(Value):
    position: int
    """Among the program's operations."""
    name: str
    error: float
    is_wrong: bool


class Explanation(Value):
    """What was found for one failure. See docs/explain.md."""

    result: str
    program: str
    case: str | None
    target: str
    kind: str
    """The result's outcome."""
    label: str
    cause: str = ""
    others: int = 0
    """How many more results have that cause."""
    message: str = ""
    """What was found, or why nothing was."""
    culprits: list[Culprit] = []
    drift: list[Drift] = []
    tolerance: dict[str, float] = {}
    """With `drift`: the `rtol` and `atol` with which the case would pass."""
    reference: str = ""
    """What said which values are right."""
    notes: list[str] = []
    ops_before: int = 0
    ops_after: int = 0
    compiles: int = 0
    flags: list[str] = []
    """The compiler's, as few as show the fault."""
    confirmed: bool = False
    """The shrunken program was run, and failed in the same way."""
    is_final: bool = False
    folder: str | None = None
    neighbourhoods: list[Neighbourhood] = []
    errors: list[ErrorPoint] = []
    """Along the graph: of each operation alone, or with `drift` as they build up."""
    dispatch: Digest | None = None
    """The one dispatch on which code generation fails."""
    tasks: list[int] = []
    """Those that built and ran the smallest failing program, for its folder."""

    @property
    def is_answered(self) -> bool:
        return bool(self.drift or (self.culprits and self.confirmed))

    @property
    def ops(self) -> str:
        """The kinds of its culprits."""
        return " + ".join(sorted({each.op for each in self.culprits}))


class OperationGroup(Value):
    """The explanations whose culprits are of the same kinds."""

    op: str
    results: list[str]


class Explanations(Value):
    """All that one job of `explain` found."""

    format: int = 1
    job: str = ""
    explanations: list[Explanation]
    groups: list[OperationGroup] = []

    @staticmethod
    def of(explanations: list[Explanation]) -> "Explanations":
        members: dict[str, list[str]] = {}
        for each in explanations:
            if each.culprits:
                members.setdefault(each.ops, []).append(each.result)
        groups = [OperationGroup(op=op, results=results) for op, results in members.items()]
        groups.sort(key=lambda group: -len(group.results))
        return Explanations(explanations=explanations, groups=groups)

    @property
    def exit_status(self) -> int:
        return 0 if all(each.is_answered for each in self.explanations) else 1
