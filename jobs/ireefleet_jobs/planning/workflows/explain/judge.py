"""Whether parts of a program give the reference's values, on the device that failed."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ireefleet_jobs.base.outcomes import Outcome
from ireefleet_jobs.iree.toolchains import has_old_comparison
from ireefleet_jobs.planning.flow import Flow
from ireefleet_jobs.planning.workflows.explain.minimising import Finding
from ireefleet_jobs.planning.workflows.explain.references import Reference
from ireefleet_jobs.planning.workflows.explain.search import Part, Search
from ireefleet_jobs.planning.workflows.explain.side_by_side import side_by_side
from ireefleet_jobs.planning.workflows.explain.tester import Run, Setup
from ireefleet_jobs.protocol.graphs import Piece
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.deviation import UNBOUNDED, Deviation
from ireefleet_jobs.tensors.sources import Tensor

_TIMES_THE_NOISE = 4
"""An error up to this multiple of what noise does to the reference is put down to rounding."""


@dataclass
class PartJudge:
    search: Search
    reference: Reference

    @cached_property
    def tolerance(self) -> Tolerance:
        """Each type's default, or the case's `rtol` if that is looser.

        Its `atol` suits its outputs alone, and a tighter `rtol` would blame mere rounding.
        """
        verify, call = self.search.subject.verify, self.search.subject.call
        assert verify and call
        defaults = [each.type.dtype.rtol for each in call.function.outputs if each.type]
        stated = verify.tolerance.rtol
        return Tolerance(rtol=stated if stated and stated > max(defaults, default=0) else None)

    def static_piece(self, operations: Collection[int], *, returns_all: bool = False) -> Piece:
        can = self.search.tester.pair.frontend.takes_constants
        return self.search.planner.piece(operations, writes_shapes_in=can, returns_all=returns_all)

    def right_outputs(self, part: Part) -> list[Tensor]:
        return [self.search.values[value] for value in part.outputs]

    def of_each(
        self, pieces: Sequence[Piece], *, allows_rounding: bool = False
    ) -> Flow[dict[Piece, Deviation]]:
        """The worst output of each. One that cannot run is left out, and sinks no other."""
        known = self.search.values.keys()
        pieces = [
            each for each in pieces if each.outputs and known >= {*each.inputs, *each.outputs}
        ]
        if not pieces:
            return {}
        part = yield from self.search.cut(pieces, is_static=True)
        if not isinstance(part, str) and not (run := (yield from self.search.run(part))).failure:
            deviations = iter(
                (yield from self.deviations(part, run, allows_rounding=allows_rounding))
            )
            return {each: worst([next(deviations) for _ in each.outputs]) for each in pieces}
        if len(pieces) == 1:
            return {}
        halves = [
            self.of_each(each, allows_rounding=allows_rounding) for each in self._split(pieces)
        ]
        first, second = yield from side_by_side(halves)
        return first | second

    def deviations(self, part: Part, run: Run, *, allows_rounding: bool) -> Flow[list[Deviation]]:
        right = self.right_outputs(part)
        found = list((yield from self.search.tester.measure(run.outputs, right, self.tolerance)))
        if allows_rounding and any(each.problem and each.error < UNBOUNDED for each in found):
            return (yield from self.without_rounding(part.pieces, found))
        return found

    def without_rounding(
        self, pieces: Sequence[Piece], found: Sequence[Deviation]
    ) -> Flow[list[Deviation]]:
        """With no problem where the reference strays as far once its own results are disturbed.

        A quantizer or a cancellation turns a difference in the last bit into a large one.
        """
        noisy = yield from self.search.cut(pieces, is_static=True, has_noise=True)
        if (
            isinstance(noisy, str)
            or (run := (yield from self.reference.run(self.search, noisy))).failure
        ):
            return list(found)
        right = self.right_outputs(noisy)
        strays = yield from self.search.tester.measure(run.outputs, right, self.tolerance)
        return [
            each.replace(problem="")
            if each.error < UNBOUNDED and each.error <= _TIMES_THE_NOISE * stray.error
            else each
            for each, stray in zip(found, strays, strict=True)
        ]

    def confirm(
        self, part: Part, setup: Setup | None = None, *, allows_rounding: bool = False
    ) -> Flow[Finding | None]:
        """If it is wrong: a run that says so, by rules which `iree-run-module` has if those do."""
        search, tester = self.search, self.search.tester
        setup = setup or tester.as_it_failed
        if not part.outputs or not search.values.keys() >= set(part.outputs):
            return None
        if (run := (yield from search.run(part, setup))).failure:
            return None
        deviations = yield from self.deviations(part, run, allows_rounding=allows_rounding)
        if not any(each.problem for each in deviations):
            return None
        assert run.verify and run.needs
        (call,), right = run.verify.execution.calls, tuple(self.right_outputs(part))
        execution = run.verify.execution.replace(calls=(call.replace(expect=right),))
        for tolerance in (*self._as_thresholds(right, deviations), self.tolerance):
            request = run.verify.replace(execution=execution, tolerance=tolerance)
            judged = yield from tester.verify(run, request, run.needs, setup, "the small program")
            if judged.failure and judged.failure.outcome is Outcome.MISMATCH:
                return Finding(part, judged, setup)
        return None

    def _as_thresholds(
        self, right: Sequence[Tensor], deviations: Sequence[Deviation]
    ) -> list[Tolerance]:
        """The tool has one `atol` for each type, and one `rtol`. These are the loosest."""
        if has_old_comparison(self.search.subject.target.toolchain):
            return []
        thresholds = {"rtol": max(each.rtol for each in deviations)}
        for tensor, each in zip(right, deviations, strict=True):
            name = tensor.type.dtype.name
            if name in ("f16", "bf16", "f32", "f64"):
                thresholds[name] = float(f"{max(each.atol, thresholds.get(name, 0)):.3g}")
            elif not each.is_exact:
                return []
        return [Tolerance(thresholds=thresholds)]

    def _split(self, pieces: Sequence[Piece]) -> tuple[Sequence[Piece], Sequence[Piece]]:
        """Operations of one kind tend to fail together, so a kind is split last."""
        operations = self.search.planner.operations

        def kind_of(piece: Piece) -> str:
            return operations[piece.operations[-1]].op

        kinds = sorted(set(map(kind_of, pieces)))
        if len(kinds) == 1:
            return pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        first = set(kinds[: len(kinds) // 2])
        return (
            [each for each in pieces if kind_of(each) in first],
            [each for each in pieces if kind_of(each) not in first],
        )


def worst(deviations: Sequence[Deviation]) -> Deviation:
    return max(deviations, key=lambda each: (bool(each.problem), each.error))
