"""The assertions that a module makes with `check.expect_*`, judged as IREE's own tool does."""

from collections.abc import Sequence
from dataclasses import dataclass

from ireefleet_jobs.tensors.comparison import Bounds, compare_values
from ireefleet_jobs.tensors.lazy import np
from ireefleet_jobs.tensors.literals import show_values
from ireefleet_jobs.tensors.types import Array, TensorType, raw_bytes

FAILED_ASSERTION = "a failed assertion"
_PRINTED_ELEMENTS = 32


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
        """Empty if it holds."""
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


def _shown(**tensors: Array) -> str:
    small = {name: each for name, each in tensors.items() if 1 < each.size <= _PRINTED_ELEMENTS}
    return "".join(f"\n  {name}: {show_values(each)}" for name, each in small.items())
