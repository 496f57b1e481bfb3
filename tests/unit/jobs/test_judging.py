import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.judging import OutputChecker
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_jobs.timing.speeds import estimate_median


def judge(got, want, dtype="f4", **tolerance):
    got, want = (a if isinstance(a, np.ndarray) else np.array(a, dtype) for a in (got, want))
    verdict = OutputChecker(Tolerance(**tolerance))
    verdict.check("", ["out"], [got], [want], [Argument(type=TensorType.of(got))])
    return verdict


@given(
    st.sampled_from(["f2", "f4", "f8", "c8", "i1", "u8", "?"]).flatmap(
        lambda t: arrays.arrays(t, 5)
    )
)
def test_a_tensor_agrees_with_itself(array):
    assert not judge(array, array.copy()).problems


@pytest.mark.parametrize("scale", [1e-300, 1e-9, 1, 1e9, 1e300])
def test_the_default_tolerance_follows_the_magnitude(scale):
    want = np.array([1.0, -2.0, 0.2, 0.0]) * scale
    assert not judge(want + 1e-9 * scale, want).problems
    assert judge(want + 1e-7 * scale, want).problems


@pytest.mark.parametrize(
    ("got", "want"), [(np.nan, 0), (0, np.nan), (np.inf, -np.inf), (3e38, np.inf), (np.inf, 3e38)]
)
def test_no_tolerance_excuses_a_wrong_nan_or_infinity(got, want):
    assert judge([got], [want], rtol=1e9, atol=1e300).problems


def test_integers_must_be_equal_unless_atol_is_stated():
    assert judge([2**63 - 1], [2**63 - 2], "i8", rtol=0.5).problems
    assert judge([-(2**63)], [2**63 - 1], "i8", atol=1).problems
    assert not judge([5], [6], "i8", atol=1).problems


def test_shape_type_and_count_must_agree():
    assert "got 2xf32, expected 1x2xf32" in judge([1, 1], [[1, 1]]).summary()
    assert "got 1xi32, expected 1xui32" in judge(np.ones(1, "i4"), np.ones(1, "u4")).summary()
    counting = OutputChecker(Tolerance())
    counting.check("", ["out"], [np.ones(1)], [], [Argument()])
    assert counting.summary() == "got 1 output, expected 0"


def test_a_mismatch_names_the_count_and_the_worst_element():
    summary = judge([[1, 2.5], [3, 9]], [[1, 2], [3, 4]]).summary()
    assert "2 of 4 elements differ; the worst is at [1, 1]: got 9, expected 4" in summary


def test_a_check_that_says_little_is_called_so():
    assert "zeros would have passed" in judge([1e-6], [1e-6], atol=1e-4).warnings()[0]
    assert not judge([0.1] * 9, [0.1] * 9).warnings()
    assert not judge([1e-6, 2e-6], [1e-6, 2e-6]).warnings()


def test_a_few_large_values_do_not_excuse_the_rest():
    assert judge([-1e9, 7, 7], [-1e9, 1, 2]).problems


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (10, 2, 9), (100, 40, 61)])
def test_the_medians_interval_has_the_ranks_of_the_binomial_tables(count, low, high):
    estimate = estimate_median(range(count, 0, -1))
    assert (estimate.low, estimate.median, estimate.high) == (low, (count + 1) / 2, high)


@pytest.mark.parametrize(
    ("wrong", "by", "passes"), [(2, 5e-4, True), (3, 5e-4, False), (1, 5e-3, False)]
)
def test_a_deep_network_may_have_few_elements_that_are_a_little_off(wrong, by, passes):
    want = np.ones(2000, np.float32)
    (got := want.copy())[:wrong] += by
    judge = OutputChecker(Tolerance())
    judge.check("", ["output 0"], [got], [want], [Argument(is_deep=True)])
    assert (not judge.problems, bool(judge.warnings())) == (passes, passes)
