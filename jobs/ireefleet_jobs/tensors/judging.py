"""The verdict on all the outputs and assertions of a case, and how far a tensor is from right."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ireefleet_jobs.base.text import counted
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.tensors.comparison import (
    USUAL_TOP_KS,
    Bounds,
    Difference,
    Metrics,
    Tolerance,
    bounds_for,
    compare_values,
    excess_of,
    precision_of,
    worst_of,
    zeros_would_pass,
)
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.numerics import (
    deviation_of_errors,
    in_chunks,
    metrics_of,
    scale_of,
    select_alike,
    unmet_limits,
)
from ireefleet_jobs.tensors.signatures import Argument, Leeway, Selection
from ireefleet_jobs.tensors.sources import Opener
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType, dtype_of, raw_bytes

STATE_A_TOLERANCE = "If this is close enough, state `rtol` and `atol`."
_MOST_PROBLEMS = 5
_WRONG_VALUES = "wrong values"
_NO_METRIC = (
    "`accept` does not apply: it has a NaN, a stray infinity or a wrong mask, is all zeros, or is "
    "too small."
)
FAILED_ASSERTION = "a failed assertion"
_PRINTED_ELEMENTS = 32
MOST_OFF_BY_A_STEP = 0.1
"""Rounding tips few elements over to the next step. A fault moves most."""
DEEP_RTOL, MOST_DEEP_OUTLIERS = 1e-3, 0.001
"""In whisper-tiny, PyTorch's own f32 is half of f32's tolerance away from its f64."""
UNBOUNDED = 1e30
"""The error of a NaN, an infinity or a wrong shape. JSON has no infinity."""


class Distance(NamedTuple):
    """How far the elements of an output are from the right ones."""

    largest: float
    mean: float


@dataclass(frozen=True)
class Assertion:
    kind: str
    """The name of its operation, such as `expect_eq`."""
    operands: Sequence[Array]

    def tensors(self) -> dict[str, Array]:
        """What to keep of one that failed, by name."""
        is_a_flag = self.kind in ("expect_true", "expect_false")
        return {} if is_a_flag else dict(zip(("got", "expected"), self.operands, strict=False))

    def problem(self) -> str:
        """Say how the assertion fails, or nothing if it holds."""
        got, *others = self.operands
        if self.kind == "expect_false":
            return "got true, expected false" if got else ""
        if self.kind == "expect_true":
            return "" if got else "got false, expected true"
        if self.kind == "expect_all_true":
            zeros = got.size - int(np.count_nonzero(got))
            return f"{zeros:,} of {got.size:,} elements are false{_shown(got=got)}" if zeros else ""
        want, *tolerances = others
        if TensorType.of(got) != TensorType.of(want):
            return f"got {TensorType.of(got)}, expected {TensorType.of(want)}"
        if raw_bytes(got) == raw_bytes(want):
            return ""
        atol, rtol = map(float, tolerances or (0, 0))
        difference = compare_values(got, want, Bounds(rtol, atol))
        if self.kind == "expect_almost_eq" and not difference:
            return ""
        said = difference or "the bits differ, in the sign of a zero or in a NaN"
        return f"{said}{_shown(got=got, expected=want)}"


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
    distances: list[Distance] = field(default_factory=list)
    """Of each output that was compared. It is 0 for one that keeps to the elementwise rule."""
    _weaknesses: list[str] = field(default_factory=list)
    _measured: list[Metrics] = field(default_factory=list)
    _is_beyond_metrics: bool = False
    """It has a problem that no `accept` would excuse."""
    _has_wrong_floats: bool = False

    @property
    def metrics(self) -> Metrics | None:
        """Give the worst metrics, or None if they would hide a problem that they do not show."""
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
        """Check assertions, and give the operands of those that fail. The source has `written`."""
        operands: list[tuple[str, Array]] = []
        for number, assertion in enumerate(evaluated, start=1):
            self.compared = True
            name = f"{call}assertion {number}"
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
        """Say how to allow such differences. A suite's cases are held to its own tool's rule."""
        if self.tolerance.thresholds is not None or self.tolerance.accept or not self.metrics:
            return ""
        lines = []
        if holds := self.metrics.as_advice():
            lines.append(f"If such differences are expected of this model, {holds} would hold.")
        if self._has_wrong_floats:
            lines.append(STATE_A_TOLERANCE)
        return "\n".join(lines)

    def warnings(self) -> tuple[str, ...]:
        unchecked = [
            f"Nothing was expected of {call}, so it went unchecked." for call in self.skipped
        ]
        weaknesses = list(dict.fromkeys(self._weaknesses))
        return (*weaknesses[:_MOST_PROBLEMS], *(unchecked if self.compared else ()))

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
        self.distances.append(_distance(got, want) if difference else Distance(0, 0))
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
        asked_for = next((each for each in rules if each.is_asked_for), None)
        if looser and asked_for:
            self._weaknesses.append(f"It agrees only at half precision: {looser.reason}.")
        elif looser:
            self._weaknesses.append(f"{name} agrees {looser.reason}. State `rtol` to be stricter.")
        elif declared.selection and self._selects_alike(got, want, declared.selection):
            self._weaknesses.append(
                f"{name} has other indices than the reference, which select the same values."
            )
        elif asked_for:
            error = f"{_distance(got, want).largest:.3g} in an element"
            error += f", with a standard deviation of {deviation_of_errors(got, want):.3g}"
            self._add(_WRONG_VALUES, f"{name}: it is off by {error}. {asked_for.reason}")
        else:
            why = f"\n{_NO_METRIC}" if self.tolerance.accept else ""
            self._add(_WRONG_VALUES, f"{name}: {difference}{why}")
            self._has_wrong_floats |= not TensorType.of(want).dtype.is_exact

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


def _shown(**tensors: Array) -> str:
    small = {name: each for name, each in tensors.items() if 1 < each.size <= _PRINTED_ELEMENTS}
    return "".join(f"\n  {name}: {show_values(each)}" for name, each in small.items())


@dataclass(frozen=True)
class LooserRule:
    rtol: float
    atol: float | None
    """None where it follows the expected values."""
    reason: str
    most_inexact: float = 1.0
    """The share of elements that may need this rule."""
    deviation: float | None = None
    """The most that the standard deviation of the errors may be."""
    is_asked_for: bool = False
    """The job chose the precision that makes it needed."""

    def allows(self, got: Array, want: Array, inexact: int) -> bool:
        """`inexact` is the number of elements that break the usual rule."""
        if inexact > math.ceil(self.most_inexact * want.size):
            return False
        if self.deviation is not None and deviation_of_errors(got, want) > self.deviation:
            return False
        atol = self.rtol * scale_of(want) if self.atol is None else self.atol
        return compare_values(got, want, Bounds(self.rtol, atol)) is None


def looser_rules(output: Argument, tolerance: Tolerance) -> list[LooserRule]:
    """The rules of which any one may pass this output. A case that states a tolerance has none."""
    if not tolerance.is_default:
        return []
    if output.leeway and output.leeway.precision:
        return [_at_half_precision(output.leeway)]
    rules = []
    if output.step:
        reason = (
            f"only within one step of {output.step:.3g}: the model quantizes it, and a value "
            "near the middle of two steps may round either way"
        )
        rules.append(LooserRule(0, output.step * 1.001, reason, MOST_OFF_BY_A_STEP))
    elif narrow := output.computed_in:
        reason = f"only at the tolerance of {narrow}, since the model computes it in {narrow}"
        rules.append(LooserRule(DTYPES[narrow].rtol, None, reason))
    elif output.is_deep:
        reason = (
            f"except in a few elements, which are within rtol {DEEP_RTOL}: rounding builds up "
            "over a network's layers"
        )
        rules.append(LooserRule(DEEP_RTOL, None, reason, MOST_DEEP_OUTLIERS))
    if leeway := output.leeway:
        reason = (
            f"only within {leeway.atol:.3g}: the reference itself moves about as far when the "
            "last bits of its inputs change"
        )
        rtol = output.type.dtype.rtol if output.type else 0
        rules.append(LooserRule(rtol, leeway.atol, reason, leeway.most_inexact))
    return rules


def _at_half_precision(leeway: Leeway) -> LooserRule:
    reason = f"PyTorch's own error in {leeway.precision} allows {leeway.atol:.3g} in an element"
    if leeway.deviation is not None:
        reason += f", and a standard deviation of {leeway.deviation:.3g}"
    return LooserRule(0, leeway.atol, reason, deviation=leeway.deviation, is_asked_for=True)


class Deviation(Value):
    problem: str
    """In words. Empty if the tensor is within its tolerance."""
    error: float
    """For floats, the least `rtol` with which it would pass; for integers, the least `atol`."""
    is_exact: bool
    scale: float
    """The size of the ordinary right values."""
    rtol: float
    atol: float


def deviation_of(
    got: Array, want: Array, tolerance: Tolerance, conversions: Mapping[str, str]
) -> Deviation:
    checker = OutputChecker(tolerance, conversions)
    dtype = dtype_of(want.dtype)
    checker.check("", [""], [got], [want], [Argument()])
    bounds = bounds_for(want, tolerance, precision_of(dtype, conversions))
    scale = scale_of(want)
    error = UNBOUNDED
    if got.shape == want.shape:
        error = min(error, _largest_error(got.astype(want.dtype, copy=False), want, scale))
    return Deviation(
        problem=checker.summary().removeprefix(": "),
        error=error,
        is_exact=dtype.is_exact,
        scale=scale,
        rtol=bounds.rtol,
        atol=bounds.atol,
    )


def _distance(got: Array, want: Array) -> Distance:
    largest = total = 0.0
    for pair in zip(in_chunks(got), in_chunks(want), strict=True):
        distances = excess_of(*pair, Bounds(0, 0)).astype(np.float64).clip(0)
        largest, total = max(largest, float(distances.max())), total + float(distances.sum())
    return Distance(min(UNBOUNDED, largest), min(UNBOUNDED, total / want.size))


def _largest_error(got: Array, want: Array, scale: float) -> float:
    largest = 0.0
    for got_part, want_part in zip(in_chunks(got), in_chunks(want), strict=True):
        distances = excess_of(got_part, want_part, Bounds(0, 0))
        if not dtype_of(want.dtype).is_exact:
            sizes = np.abs(want_part).astype(np.float64)
            distances = distances / (scale + np.where(np.isfinite(sizes), sizes, 0))
        largest = max(largest, float(distances.max()))
    return largest
