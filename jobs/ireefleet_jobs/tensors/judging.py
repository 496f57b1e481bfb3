"""The verdict on all the outputs of a case, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.tensors.assertions import FAILED_ASSERTION, Assertion
from ireefleet_jobs.tensors.comparison import (
    Bounds,
    Difference,
    Tolerance,
    bounds_for,
    compare_values,
    precision_of,
    zeros_would_pass,
)
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.looser_rules import looser_rules
from ireefleet_jobs.tensors.metrics import USUAL_TOP_KS, Metrics, worst_of
from ireefleet_jobs.tensors.numerics import metrics_of, select_alike, unmet_limits
from ireefleet_jobs.tensors.signatures import Argument, Selection
from ireefleet_jobs.tensors.sources import Opener
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType

_MOST_PROBLEMS = 5
_WRONG_VALUES = "wrong values"
_NO_METRIC = (
    "`accept` does not apply: it has a NaN, a stray infinity or a wrong mask, is all zeros, or is "
    "too small."
)


@dataclass
class OutputChecker:
    tolerance: Tolerance
    conversions: Mapping[str, str] = field(default_factory=dict)
    """The element types that the compiler replaced."""
    open: Opener | None = None
    """Reads the scores from which an output of indices selects."""

    problems: list[str] = field(default_factory=list)
    cause: str = ""
    """The kind of the first problem."""
    compared: bool = False
    skipped: list[str] = field(default_factory=list)
    wrong: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """The names of outputs. One is unchecked if it is ignored, or if zeros would have passed."""
    _weaknesses: list[str] = field(default_factory=list)
    _measured: list[Metrics] = field(default_factory=list)
    _is_beyond_metrics: bool = False
    """It has a problem that no `accept` would excuse."""

    @property
    def metrics(self) -> Metrics | None:
        """None beside a problem that they do not show, where good figures would mislead."""
        return None if self._is_beyond_metrics else worst_of(self._measured)

    def skip(self, call: str, names: Sequence[str]) -> None:
        """Note a call that has nothing expected of it."""
        self.unchecked += names
        if names:
            self.skipped.append(call.removesuffix(", ") or "its result")

    def check(
        self,
        call: str,
        names: Sequence[str],
        got: Sequence[Array],
        want: "Sequence[Array | None]",
        declared: Sequence[Argument],
    ) -> None:
        if len(got) != len(want):
            problem = f"{call}got {counted(len(got), 'output')}, expected {len(want)}"
            self._add("a wrong number of outputs", problem)
            return
        for index, name in enumerate(names):
            wanted, problems = want[index], len(self.problems)
            if wanted is None:
                self.unchecked.append(name)
                continue
            self.compared = True
            self._check_one(name, got[index], wanted, declared[index])
            if len(self.problems) > problems:
                self.wrong.append(name)

    def check_assertions(
        self, call: str, evaluated: Sequence[Assertion], written: int
    ) -> list[tuple[str, Array]]:
        """Gives the operands of those that fail. `written` is how many the source has."""
        operands: list[tuple[str, Array]] = []
        for number, assertion in enumerate(evaluated, start=1):
            self.compared, name = True, f"{call}assertion {number}"
            if problem := assertion.problem():
                self.wrong.append(name)
                self._add(FAILED_ASSERTION, f"{name} (check.{assertion.kind}): {problem}")
                if len(self.problems) <= _MOST_PROBLEMS:
                    operands += [(f"{name}, {k}", each) for k, each in assertion.tensors().items()]
        if len(evaluated) < written:
            self._weaknesses.append(
                f"Only {len(evaluated)} of the {written} assertions were evaluated: the others "
                "lie on a path that was not taken."
            )
        return operands

    def summary(self) -> str:
        lines = self.problems[:_MOST_PROBLEMS]
        if more := len(self.problems) - len(lines):
            lines.append(f"and {more} more")
        return "\n".join(lines)

    def advice(self) -> str:
        """A suite's cases are held to its own tool's rule, so they get none."""
        if self.tolerance.thresholds is not None or self.tolerance.accept or not self.metrics:
            return ""
        holds = self.metrics.as_advice()
        return holds and f"\nIf such differences are expected of this model, {holds} would hold."

    def warnings(self) -> tuple[str, ...]:
        unchecked = [
            f"Nothing was expected of {call}, so it went unchecked." for call in self.skipped
        ]
        return (*self._weaknesses[:_MOST_PROBLEMS], *(unchecked if self.compared else ()))

    def _add(self, cause: str, problem: str) -> None:
        self._is_beyond_metrics |= cause != _WRONG_VALUES
        self.cause = self.cause or cause
        self.problems.append(problem)

    def _check_one(self, name: str, got: Array, want: Array, declared: Argument) -> None:
        got_type, want_type = TensorType.of(got), TensorType.of(want)
        converted = DTYPES[self.conversions.get(want_type.dtype.name, want_type.dtype.name)]
        if got_type.dtype == converted:
            got = got.astype(want.dtype, copy=False)
        elif declared.type is None and got_type.dtype.differs_only_in_sign(want_type.dtype):
            got = got.view(want.dtype)  # Nothing records this output's sign.
        if TensorType.of(got) != want_type:
            self._add("a wrong shape or type", f"{name}: got {got_type}, expected {want_type}")
            return

        bounds = bounds_for(want, self.tolerance, precision_of(want_type.dtype, self.conversions))
        difference = compare_values(got, want, bounds)
        limits = (
            self.tolerance.accept.model_dump(exclude_none=True) if self.tolerance.accept else {}
        )
        top_ks = (limits["top_k"],) if "top_k" in limits else USUAL_TOP_KS
        measured = metrics_of(got, want, bounds.rtol, bounds.atol, top_ks)
        self._measured += [Metrics(**measured)] if measured else []
        unmet = unmet_limits(measured, limits) if measured else None
        if unmet:
            self._add(_WRONG_VALUES, f"{name}: {'; '.join(unmet)}")
        elif unmet is None and difference:
            self._judge_difference(name, got, want, declared, difference)
            self._is_beyond_metrics |= not measured
        elif unmet is None:
            self._doubt_agreement(name, want, bounds)

    def _judge_difference(
        self, name: str, got: Array, want: Array, declared: Argument, difference: Difference
    ) -> None:
        rules = looser_rules(declared, self.tolerance)
        looser = next((each for each in rules if each.allows(got, want, difference.count)), None)
        if looser:
            self._weaknesses.append(f"{name} agrees {looser.reason}. State `rtol` to be stricter.")
        elif declared.selection and self._selects_alike(got, want, declared.selection):
            self._weaknesses.append(
                f"{name} has other indices than the reference, which select the same values."
            )
        else:
            why = f"\n{_NO_METRIC}" if self.tolerance.accept else ""
            self._add(_WRONG_VALUES, f"{name}: {difference}{why}")

    def _selects_alike(self, got: Array, want: Array, selection: Selection) -> bool:
        assert self.open
        scores = selection.scores
        return select_alike(
            got, want, scores.load(self.open), selection.axis, scores.type.dtype.rtol
        )

    def _doubt_agreement(self, name: str, want: Array, bounds: Bounds) -> None:
        if zeros_would_pass(want, bounds):
            if want.any():
                self.unchecked.append(name)
            self._weaknesses.append(f"This check says little: zeros would have passed for {name}.")
        elif want.size and want.flat[0] != want.flat[0] and np.isnan(want).all():
            self._weaknesses.append(f"This check says little: {name} is NaN on both sides.")


def disagreement(
    names: Sequence[str],
    one: Sequence[Array],
    other: Sequence[Array],
    tolerance: Tolerance,
    conversions: Mapping[str, str],
) -> tuple[str, bool]:
    """How two runs differ, and whether that gives the other's values first.

    Neither is taken as right: they agree if either could be expected.
    """
    judges = [OutputChecker(tolerance, conversions), OutputChecker(tolerance, conversions)]
    for judge, got, want in zip(judges, (one, other), (other, one), strict=True):
        judge.check("", names, got, want, [Argument()] * len(names))
    if not all(judge.problems for judge in judges):
        return "", False
    # Where one side was demoted, only one of the two orders gets as far as the values.
    furthest = max(judges, key=lambda judge: judge.cause == _WRONG_VALUES)
    words = furthest.summary().replace("got ", "").replace(", expected ", " against ")
    return words, furthest is judges[1]
