"""The search for one result's culprits: its program as a graph, its parts, and what is known."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ireefleet_jobs.planning.choosing_software import choose_software
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.pieces import CutPlanner
from ireefleet_jobs.planning.workflows.explain.side_by_side import SearchEndedError
from ireefleet_jobs.planning.workflows.explain.subject import Subject
from ireefleet_jobs.planning.workflows.explain.tester import Run, Setup, Tester
from ireefleet_jobs.protocol.graphs import Graph, Piece
from ireefleet_jobs.protocol.steps.cut import CutOut, CutRequest
from ireefleet_jobs.protocol.steps.outline import Outlined, OutlineRequest
from ireefleet_jobs.resolve.job import JobLimits, Model
from ireefleet_jobs.results.explanation import Culprit, Explanation, Neighbourhood
from ireefleet_jobs.tensors.signatures import Argument, Function
from ireefleet_jobs.tensors.sources import StoredTensor, Tensor, drawn
from ireefleet_jobs.tensors.types import TensorType

_MOST_NEIGHBOURHOODS, _MOST_NEIGHBOURS = 8, 6
_ANY_SIZE = 2
_LEAST_PATIENCE = 5.0


@dataclass(frozen=True)
class Part:
    """Pieces of the program, as a program of their own."""

    pieces: tuple[Piece, ...]
    model: Model
    function: Function
    inputs: tuple[Tensor, ...]

    @property
    def outputs(self) -> list[int]:
        return [value for piece in self.pieces for value in piece.outputs]

    @property
    def operations(self) -> list[int]:
        return [index for piece in self.pieces for index in piece.operations]


@dataclass
class Search:
    subject: Subject
    explanation: Explanation
    """The best so far."""
    publish: Callable[[Explanation], Flow[None]]
    budget: float
    planner: CutPlanner = field(default_factory=lambda: CutPlanner(Graph()))
    suspect: int | None = None
    values: dict[int, Tensor] = field(default_factory=dict)
    """The case's inputs, and what the reference gave for the others."""
    compiles: set[str] = field(default_factory=set)
    """The different ones that it has asked for, whether or not they were cached."""
    tester: Tester = field(init=False)

    def start(self) -> Flow[None]:
        subject = self.subject
        pair = yield from choose_software(subject.job, subject.program, subject.target)
        if isinstance(pair, tuple):
            raise SearchEndedError(f"The search cannot start. {pair[1].message}")
        self.tester = Tester(subject, pair, self.compiles)
        request = OutlineRequest(
            software=pair.toolchain | pair.framework,
            model=subject.program.model,
            function=subject.function,
            diagnostic=subject.diagnostic,
        )
        outlined: Outlined = (yield from self.tester.ask(request, "its operations")).answer
        if outlined.failure:
            raise SearchEndedError(f"It cannot be taken apart. {outlined.failure.message}")
        self.planner, self.suspect = CutPlanner(outlined.graph), outlined.suspect
        if not (count := len(self.planner.candidates)):
            raise SearchEndedError("It has no operation that could be tried by itself.")
        if subject.call:
            if len(subject.call.inputs) != len(outlined.graph.inputs):
                raise SearchEndedError("It cannot be taken apart, since it takes tuples.")
            self.learn(outlined.graph.inputs, subject.call.inputs)
        yield from self.update(ops_before=count, ops_after=count)

    @property
    def quick_limits(self) -> JobLimits:
        """For what may hang, so that a few candidates cannot use up the budget."""
        limits, most = self.subject.program.limits, max(_LEAST_PATIENCE, self.budget / 30)
        return limits.replace(
            compile_timeout=min(limits.compile_timeout, 3 * most),
            run_timeout=min(limits.run_timeout, most),
        )

    def learn(self, values: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self.values.update(zip(values, tensors, strict=True))
        actual = {value: tensor.type for value, tensor in self.values.items()}
        self.planner = CutPlanner(self.planner.graph, actual)

    def cut(
        self, pieces: Sequence[Piece], *, is_static: bool = False, has_noise: bool = False
    ) -> Flow[Part | str]:
        """The part, or why there is none. With `is_static`, each size is the one that it had."""
        pair, planner = self.tester.pair, self.planner
        entering = [value for piece in pieces for value in piece.inputs]
        types = {}
        for value in (*entering, *(value for piece in pieces for value in piece.outputs)):
            if type := (is_static and planner.actual.get(value)) or planner.declared_type(value):
                types[value] = type
        inputs = {value: self._input(value) for value in entering if value in types}
        constants = {value: self.values[value] for piece in pieces for value in piece.constants}
        request = CutRequest(
            software=pair.toolchain | pair.framework,
            model=self.subject.program.model,
            function=self.subject.function,
            pieces=tuple(pieces),
            types=types,
            examples={v: tensor.type for v, tensor in inputs.items() if not types[v].is_static},
            constants={v: each for v, each in constants.items() if isinstance(each, StoredTensor)},
            has_noise=has_noise,
        )
        made: CutOut = (yield from self.tester.ask(request, self._label(pieces))).answer
        if made.failure or not made.model:
            return made.failure.message if made.failure else ""
        arguments = tuple(Argument(name=name) for name in made.input_names)
        function = Function(name="main", inputs=arguments, outputs=())
        tensors = tuple(inputs[value] for value in entering if value in inputs)
        return Part(tuple(pieces), made.model, function, tensors)

    def run(self, part: Part, setup: Setup | None = None, **options: Any) -> Flow[Run]:
        setup, label = setup or self.tester.as_it_failed, self._label(part.pieces)
        return (yield from self.tester.run(part.model, part.inputs, setup, label, **options))

    def update(self, **changes: object) -> Flow[None]:
        self.explanation = self.explanation.replace(compiles=len(self.compiles), **changes)
        yield from self.publish(self.explanation)

    def note(self, text: str) -> Flow[None]:
        yield from self.update(notes=[*self.explanation.notes, text])

    def keep(self, part: Part, run: Run, setup: Setup) -> Flow[None]:
        """A smaller program that has failed in the same way."""
        count = len(self.planner.among(part.operations))
        yield from self.update(
            ops_after=count, tasks=list(run.task_ids), flags=list(setup.flags), confirmed=True
        )

    def blame(self, messages: dict[int, str], message: str = "") -> Flow[None]:
        """`messages` say what is wrong with each culprit."""
        culprits = {index: self.described(index, said) for index, said in sorted(messages.items())}
        neighbourhoods = [
            Neighbourhood(
                before=self._all_described(self.planner.feeding(index)),
                culprit=culprit,
                after=self._all_described(self.planner.using(index)),
            )
            for index, culprit in list(culprits.items())[:_MOST_NEIGHBOURHOODS]
        ]
        yield from self.update(
            culprits=list(culprits.values()), neighbourhoods=neighbourhoods, message=message
        )

    def described(self, index: int, message: str = "") -> Culprit:
        each = self.planner.operations[index]
        return Culprit(op=each.op, name=each.name, location=each.location, message=message)

    def _all_described(self, operations: Sequence[int]) -> list[Culprit]:
        return [self.described(index) for index in operations[:_MOST_NEIGHBOURS]]

    def _input(self, value: int) -> Tensor:
        """Random where no reference gave one. A fault that needs others keeps their source."""
        if value in self.values:
            return self.values[value]
        type = self.planner.declared_type(value)
        assert type
        shape = tuple(_ANY_SIZE if size is None else size for size in type.shape)
        return drawn(TensorType(shape, type.dtype), value)

    def _label(self, pieces: Collection[Piece]) -> str:
        count = sum(len(self.planner.among(piece.operations)) for piece in pieces)
        return f"{count:,} of its operations"
