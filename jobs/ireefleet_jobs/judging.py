"""The verdict on all the outputs of a case, in words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ireefleet_jobs.comparison import (
    Tolerance,
    bounds_for,
    compare_values,
    differs_only_in_nans,
    is_one_constant,
    mostly_unchecked,
    zeros_would_pass,
)
from ireefleet_jobs.signatures import Argument
from ireefleet_jobs.tensors.types import DTYPES, Array, TensorType
from ireefleet_jobs.text import counted

_MOST_PROBLEMS = 5


@dataclass
class Judge:
    tolerance: Tolerance
    conversions: Mapping[str, str] = field(default_factory=dict)
    """The element types that the compiler replaced."""
    random_reference: bool = False

    problems: list[str] = field(default_factory=list)
    compared: bool = False
    skipped: list[str] = field(default_factory=list)
    _weaknesses: list[str] = field(default_factory=list)

    def skip(self, call: str, got: Sequence[Array]) -> None:
        """Note a call that has nothing expected of it."""
        if got:
            self.skipped.append(call.removesuffix(", "))

    def check(
        self,
        call: str,
        names: Sequence[str],
        got: Sequence[Array],
        want: "Sequence[Array | None]",
        declared: Sequence[Argument],
    ) -> None:
        if len(got) != len(want):
            self.problems.append(f"{call}got {counted(len(got), 'output')}, expected {len(want)}")
            return
        for index, name in enumerate(names):
            if (wanted := want[index]) is not None:
                self.compared = True
                self._check_one(name, got[index], wanted, declared[index])

    def summary(self) -> str:
        more = len(self.problems) - _MOST_PROBLEMS
        return "\n".join([*self.problems[:_MOST_PROBLEMS], *([f"and {more} more"] * (more > 0))])

    def warnings(self) -> tuple[str, ...]:
        unchecked = [
            f"Nothing was expected of {call}, so it went unchecked." for call in self.skipped
        ]
        return (*self._weaknesses[:_MOST_PROBLEMS], *(unchecked if self.compared else ()))

    @property
    def _atol_follows_the_values(self) -> bool:
        return self.tolerance.atol is None and self.tolerance.thresholds is None

    def _check_one(self, name: str, got: Array, want: Array, declared: Argument) -> None:
        got_type, want_type = TensorType.of(got), TensorType.of(want)
        converted = DTYPES[self.conversions.get(want_type.dtype.name, want_type.dtype.name)]
        if got_type.dtype == converted:
            got = got.astype(want.dtype, copy=False)
        elif declared.type is None and got_type.dtype.differs_only_in_sign(want_type.dtype):
            got = got.view(want.dtype)  # Nothing records this output's sign.
        if TensorType.of(got) != want_type:
            self.problems.append(f"{name}: got {got_type}, expected {want_type}")
            return

        precision = max(want_type.dtype, converted, key=lambda dtype: dtype.rtol)
        bounds = bounds_for(want, self.tolerance, precision)
        difference = compare_values(got, want, bounds)
        if difference and self.tolerance.is_old_tool and differs_only_in_nans(got, want, bounds):
            self._weaknesses.append(
                f"{name} is wrong: it has {difference.got} for {difference.want}. It passes only "
                "because iree-run-module before 3.12 takes a NaN for any value. State `atol` to "
                "have it fail."
            )
        elif difference:
            self.problems.append(f"{name}: {difference}")
        elif zeros_would_pass(want, bounds):
            self._weaknesses.append(f"This check says little: zeros would have passed for {name}.")
        elif self._atol_follows_the_values and mostly_unchecked(want, bounds):
            self._weaknesses.append(
                f"This check says little: in {name}, a few large values set atol to "
                f"{bounds.atol:.3g}, which is more than most of the others. State `atol`."
            )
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
) -> str:
    """How two runs differ. Neither is taken as right: they agree if either could be expected."""
    summaries = []
    for got, want in ((one, other), (other, one)):
        judge = Judge(tolerance, conversions)
        judge.check("", names, got, want, [Argument()] * len(names))
        summaries.append(judge.summary())
    # Where one side was demoted, only one of the two orders gets as far as the values.
    worded = (
        max(summaries, key=lambda summary: "element" in summary)
        .replace("got ", "")
        .replace(", expected ", " against ")
    )
    return worded if all(summaries) else ""
