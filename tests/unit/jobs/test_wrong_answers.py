"""A wrong answer has nowhere to hide, and a sound one passes: the rules, as plain functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ireefleet_jobs.tensors import numerics
from ireefleet_jobs.tensors.comparison import Metrics, Tolerance
from ireefleet_jobs.tensors.judging import OutputChecker
from ireefleet_jobs.tensors.signatures import Argument

ACCEPTS = [{"cosine": 0.99}, {"psnr": 30}, {"top_k": 1}, {"outliers": 0.01}]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def passes(got, want, accept=None, output=None, dtype="f4", **tolerance):
    checker = OutputChecker(Tolerance(accept=accept and Metrics(**accept), **tolerance))
    got, want = np.asarray(got, dtype), np.asarray(want, dtype)
    checker.check("", ["out"], [got], [want], [output or Argument()])
    return not checker.problems


def masked(values, share, mask):
    return np.where(np.random.default_rng(9).random(values.shape) < share, mask + values, values)


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([2e6, 2, 4, 6], [2e6, -50, 70, 0]),
        ([2e6, 2, 4, 6.06], [2e6, 2, 4, 6]),
        ([2e6, 0, 0.01, 0], [2e6, 0, 0, 0]),
        ([1, 1e-6, 2e-6], [1, -5e-5, 3e-5]),
        ([-1e9, 1e-6, 2e-6], [-1e9, 1e-6, 3e-6]),
        ([610, 380, 95, 240, 0.91, 0.5], [610, 380, 95, 240, 0.9, 0.5]),
    ],
)
def test_a_few_large_values_never_excuse_the_rest(got, want):
    assert not passes(got, want)
    assert not passes(got, want, rtol=1e-3)


@pytest.mark.parametrize("share", [0.01, 0.5, 0.99])
@pytest.mark.parametrize("mask", [-1e4, -1e9, -3e38, -np.inf])
@pytest.mark.parametrize("accept", [None, {"cosine": 0.99}, {"psnr": 30}])
def test_a_mask_of_any_size_and_extent_hides_nothing(share, mask, accept):
    scores = normal(4, 1000)
    want = masked(scores, share, mask)
    assert passes(masked(scores + 1e-6 * normal(4, 1000, seed=1), share, mask), want, accept)
    assert not passes(masked(normal(4, 1000, seed=2), share, mask), want, accept)
    assert not passes(scores, want, accept)


def test_what_is_left_when_large_values_cancel_is_rounding():
    assert passes(np.eye(8) + 2e-7 * normal(8, 8), np.eye(8) + 2e-7 * normal(8, 8, seed=1))
    assert passes(np.eye(8) + 1e-5 * normal(8, 8), np.eye(8))


def test_probabilities_that_are_mostly_near_zero_pass_with_their_rounding():
    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum()

    logits = 8 * normal(1000)
    assert passes(softmax(logits + 1e-5 * normal(1000, seed=1)) + 6e-8, softmax(logits))
    assert passes(softmax(logits + 0.03 * normal(1000, seed=1)), softmax(logits), {"cosine": 0.99})


@given(st.integers(0, 1000), st.sampled_from([1e-20, 1e-3, 1, 1e3, 1e20]), st.integers(16, 300))
def test_rounding_passes_and_one_percent_fails_at_every_scale(seed, scale, size):
    want = scale * normal(size, seed=seed)
    assert passes(want + 1e-6 * scale * normal(size, seed=seed + 1), want)
    assert not passes(want * 1.01, want)


@pytest.mark.parametrize("accept", ACCEPTS)
@pytest.mark.parametrize("factor", [2000, 1.67, 1.1, 0.9, -1])
def test_no_accept_passes_a_wrong_scale(accept, factor):
    assert not passes(factor * normal(16, 64), normal(16, 64), accept)


def test_a_case_may_state_how_far_its_scale_is_off():
    assert passes(1.1 * normal(16, 64), normal(16, 64), {"top_k": 1, "scale": 0.2})


@pytest.mark.parametrize("accept", ACCEPTS)
@pytest.mark.parametrize("length", [4, 384])
def test_the_worst_row_decides(accept, length):
    want = normal(256, length)
    got = want.copy()
    got[77] = -want[77, ::-1] if length < 8 else normal(length, seed=1)
    got[77, want[77].argmax()] = -3
    assert not passes(got, want, accept)


@pytest.mark.parametrize("accept", ACCEPTS[:2])
def test_a_shared_offset_is_no_agreement(accept):
    offsets = -100 + 20 * normal(4, 1)
    want = offsets + 3 * normal(4, 5000)
    assert not passes(offsets + 3 * normal(4, 5000, seed=1), want, accept)
    assert not passes(want + 3, want, accept)
    assert passes(want + 0.05 * normal(4, 5000, seed=1), want, accept)


@pytest.mark.parametrize("accept", ACCEPTS[:2])
def test_a_few_huge_features_do_not_outweigh_the_others(accept):
    huge = np.where(np.arange(768) % 256, 0, np.geomspace(20, 3000, 768))
    assert not passes(huge + normal(16, 768, seed=1), huge + normal(16, 768), accept)


def test_noise_in_a_row_of_padding_is_no_wrong_row():
    want = normal(8, 64)
    want[5:] = 0
    assert passes(want + 0.01 * normal(8, 64, seed=1), want, {"cosine": 0.99})


def test_the_metrics_of_plain_noise_are_the_textbooks():
    want = np.random.default_rng(0).uniform(0, 255, 10_000)
    got = want + 2 * normal(10_000)
    found = numerics.metrics_of(got, want, 0, 0, ())
    assert found["psnr"] == pytest.approx(20 * np.log10(255 / 2), abs=0.1)
    assert found["cosine"] == pytest.approx(np.corrcoef(got, want)[0, 1], abs=1e-5)


@pytest.mark.parametrize("shape", [(6000,), (3, 2000), (1500, 4)])
def test_a_tensor_too_large_for_one_chunk_is_judged_alike(monkeypatch, shape):
    monkeypatch.setattr(numerics, "CHUNK", 512)
    want = masked(normal(*shape), 0.3, -1e9)
    assert 0.8 < numerics.scale_of(want) < 1.2
    got = want.copy()
    got.reshape(-1)[-400:] = masked(normal(*shape, seed=1), 0.3, -1e9).reshape(-1)[-400:]
    assert numerics.metrics_of(want + 1e-3, want, 0, 0, ())["cosine"] > 0.999
    assert numerics.metrics_of(got, want, 0, 0, ())["cosine"] < 0.9


def test_a_nan_is_wrong_whichever_release_of_the_tool_a_suite_runs_on():
    assert not passes([np.nan, np.nan], [1, 2], thresholds={}, is_old_tool=True)
    assert passes([np.nan], [np.nan], thresholds={}, is_old_tool=True)


def test_a_case_may_say_that_no_nan_is_right():
    assert not passes([1, np.nan], [1, np.nan], nan_fails=True)


@pytest.mark.parametrize(
    ("size", "off", "by", "is_right"),
    [(648, 3, 1, True), (4, 1, 1, True), (648, 1, 2, False), (648, 100, 1, False)],
)
def test_a_quantized_output_may_be_one_step_off_in_a_few_places(size, off, by, is_right):
    want = np.arange(size) % 100
    got = want + by * (np.arange(size) < off)
    assert passes(got, want, output=Argument(step=1), dtype="i1") == is_right


@pytest.mark.parametrize(
    ("got", "is_right"),
    [
        ([1, 0, 2], True),
        ([1, 4, 0], True),
        ([0, 1, 2], False),
        ([1, 2, 2], False),
        ([1, 2, 3], False),
        ([1, 2, 5], False),
        ([1, 2, -1], False),
    ],
)
def test_indices_are_right_if_they_select_the_same_values(got, is_right):
    scores = np.array([[0, 7, 0, -1, 0]], "f4")
    alike = numerics.select_alike(np.array([got]), np.array([[1, 2, 4]]), scores, -1, 1e-4)
    assert alike == is_right


@pytest.mark.parametrize("accept", [{"cosine": 0.999}, {"psnr": 40}])
def test_an_error_in_the_large_values_themselves_is_no_small_one(accept):
    want = np.random.default_rng(0).normal(size=(4, 1000))
    want[:, 0] = 1000
    assert not passes(np.where(want == 1000, 1400, want), want, accept=accept)
