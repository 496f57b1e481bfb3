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
    differs_only_in_nans,
    is_one_constant,
    mostly_unchecked,
    precision_of,
    root_mean_square,
    zeros_would_pass,
)
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.looser_rules import LooserRule
from ireefleet_jobs.tensors.metrics import Metrics, measure, worst_of
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType

_MOST_PROBLEMS = 5
_WRONG_VALUES = "wrong values"
_HIDDEN_BELOW = 1e-3
"""Of the root mean square: no usual limit of a metric sees a value as small as that."""
_NO_METRIC = (
    "`accept` does not apply: it has a NaN or a stray infinity, is all zeros, or is too small."
)


@dataclass
class OutputChecker:
    tolerance: Tolerance
    conversions: Mapping[str, str] = field(default_factory=dict)
    """The element types that the compiler replaced."""
    random_reference: bool = False

    problems: list[str] = field(default_factory=list)
    cause: str = ""
    """The kind of the first problem."""
    compared: bool = False
    skipped: list[str] = field(default_factory=list)
    _weaknesses: list[str] = field(default_factory=list)
    _measured: list[Metrics] = field(default_factory=list)
    _is_beyond_metrics: bool = False
    """It has a problem that no `accept` would excuse."""

    @property
    def metrics(self) -> Metrics | None:
        """None beside a problem that they do not show, where good figures would mislead."""
        return None if self._is_beyond_metrics else worst_of(self._measured)

    def skip(self, call: str, got: Sequence[Array]) -> None:
        """Note a call that has nothing expected of it."""
        if got:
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
            if (wanted := want[index]) is not None:
                self.compared = True
                self._check_one(name, got[index], wanted, declared[index])

    def check_assertions(
        self, call: str, evaluated: Sequence[Assertion], written: int
    ) -> list[tuple[str, Array]]:
        """Gives the operands of those that fail. `written` is how many the source has."""
        operands: list[tuple[str, Array]] = []
        for number, assertion in enumerate(evaluated, start=1):
            self.compared, name = True, f"{call}assertion {number}"
            if problem := assertion.problem():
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

    @property
    def _atol_follows_the_values(self) -> bool:
        return self.tolerance.atol is None and self.tolerance.thresholds is None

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
        accept = self.tolerance.accept
        outliers, top_k = difference.count if difference else 0, accept.top_k if accept else None
        metrics = measure(got, want, outliers, top_k)
        self._measured += [metrics] if metrics else []
        if accept and metrics and metrics.can_judge(accept):
            self._judge_by_metrics(name, got, want, bounds, metrics.unmet(accept))
        elif difference:
            self._judge_difference(name, got, want, declared, difference)
            self._is_beyond_metrics |= not metrics
        else:
            self._doubt_agreement(name, want, bounds)

    def _judge_by_metrics(
        self, name: str, got: Array, want: Array, bounds: Bounds, unmet: Sequence[str]
    ) -> None:
        if unmet:
            self._add(_WRONG_VALUES, f"{name}: {'; '.join(unmet)}")
        elif not 0.5 < (ratio := root_mean_square(got) / root_mean_square(want)) < 2:
            self._weaknesses.append(
                f"This check says little: {name} is {ratio:.3g} times as large as expected, which "
                "`accept` does not see. Add `psnr` to it."
            )
        elif mostly_unchecked(want, Bounds(0, root_mean_square(want) * _HIDDEN_BELOW)):
            self._weaknesses.append(
                f"This check says little: in {name}, a few large values outweigh most of the "
                "others in every metric but `top_k`."
            )
        elif is_one_constant(want, bounds):
            self._weaknesses.append(f"This check says little: {name} should be one constant.")

    def _judge_difference(
        self, name: str, got: Array, want: Array, declared: Argument, difference: Difference
    ) -> None:
        looser = LooserRule.of(declared, self.tolerance)
        if self.tolerance.is_old_tool and differs_only_in_nans(got, want, difference.bounds):
            self._weaknesses.append(
                f"{name} is wrong: it has {difference.got} for {difference.want}. It passes only "
                "because iree-run-module before 3.12 takes a NaN for any value. State `atol` to "
                "have it fail."
            )
        elif looser and looser.allows(got, want, difference.count):
            self._weaknesses.append(f"{name} agrees {looser.reason}. State `rtol` to be stricter.")
        else:
            why = f"\n{_NO_METRIC}" if self.tolerance.accept else ""
            self._add(_WRONG_VALUES, f"{name}: {difference}{why}")

    def _doubt_agreement(self, name: str, want: Array, bounds: Bounds) -> None:
        if zeros_would_pass(want, bounds):
            self._weaknesses.append(f"This check says little: zeros would have passed for {name}.")
        elif self._atol_follows_the_values and mostly_unchecked(want, bounds):
            self._weaknesses.append(
                f"This check says little: in {name}, a few large values set atol to "
                f"{bounds.atol:.3g}, which is more than most of the others. State `atol`."
            )
        elif want.size and want.flat[0] != want.flat[0] and np.isnan(want).all():
            self._weaknesses.append(f"This check says little: {name} is NaN on both sides.")
        elif self.random_reference and is_one_constant(want, bounds):
            self._weaknesses.append(
                f"This check says little: for {name}, the framework's answer to random inputs is "
                "one constant. Give realistic inputs or trained weights."
            )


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
