"""The loop that generates, on a stand-in for a module, and the tolerance of half precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ireefleet_jobs.protocol.prompts import Decoding
from ireefleet_jobs.tensors.comparison import Tolerance
from ireefleet_jobs.tensors.judging import OutputChecker
from ireefleet_jobs.tensors.signatures import Argument
from ireefleet_workers.frontends.precision import loss_at_precision
from ireefleet_workers.runner.decoding import new_tokens
from ireefleet_workers.runner.wire import UnsupportedError

VOCABULARY = 11


def rules(**stated):
    return dict(Decoding(**{"cache_length": 16, "chunk": 4, "buffers": {}} | stated))


def summing(length):
    """A stand-in whose likeliest token is the sum of those in its cache."""
    cache = np.full(length, 1000)

    def step(function, tokens, start, last=(0,)):
        cache[start[0] + np.arange(tokens.size)] = tokens[0]
        best = cache[: start[0] + last[0] + 1].sum() % VOCABULARY
        return -np.float32((np.arange(VOCABULARY) - best) % VOCABULARY)

    return step


@given(st.lists(st.integers(0, 10), min_size=1, max_size=20), st.integers(1, 6), st.data())
def test_every_prompt_that_fits_is_cached_whole_and_no_other_is_started(prompt, most, data):
    length = data.draw(st.integers(2, 24))
    chunk = data.draw(st.integers(1, length))
    tokens = new_tokens(
        summing(length), rules(cache_length=length, chunk=chunk), np.array(prompt), most
    )
    if len(prompt) + most > length:
        with pytest.raises(ValueError, match="too long"):
            next(tokens)
    else:
        assert list(tokens) == [(sum(prompt) << count) % VOCABULARY for count in range(most)]


@pytest.mark.parametrize(
    ("stated", "fed", "expected"),
    [
        ({}, (), [1, 2, 4, 8]),
        ({"end_tokens": (4, 9)}, (), [1, 2, 4]),
        ({"suppressed": (2,)}, (), [1, 3, 5, 10]),
        ({"suppressed_at_first": (1, 3)}, (), [2, 3, 6, 1]),
        ({"forced_first": 5}, (), [5, 6, 1, 2]),
        ({"end_tokens": (2,)}, (1, 1, 7, 7, 7), [1, 2, 9, 5]),
    ],
)
def test_tokens_follow_the_rules_and_what_is_fed(stated, fed, expected):
    assert list(new_tokens(summing(16), rules(**stated), np.array([1]), 4, fed)) == expected


LOGITS = np.random.default_rng(0).normal(-80, 3, 4000).astype(np.float32)


def noise(size, seed):
    return np.random.default_rng(seed).normal(0, size, LOGITS.shape).astype(np.float32)


@pytest.mark.parametrize(
    ("error", "passes"),
    [(noise(0.04, 2) - 1, True), (noise(0.3, 2), False), (np.float32(9), False)],
    ids=["as-the-framework", "noise-within-the-largest-error", "a-far-offset"],
)
def test_half_precision_allows_only_what_the_framework_loses(error, passes):
    traits = loss_at_precision([LOGITS], [LOGITS + 0.5 + noise(0.02, 1)], "f16")
    checker = OutputChecker(Tolerance())
    declared = Argument(leeway=traits["leeway"], computed_in="f16")
    checker.check("", ["logits"], [LOGITS + error], [LOGITS], [declared])
    assert (not checker.problems) == passes


def test_precision_that_loses_the_answer_proves_nothing():
    assert loss_at_precision([LOGITS], [LOGITS + noise(1, 1)], "bf16")["is_mostly_lost"]
    with pytest.raises(UnsupportedError, match="Use --dtype bf16"):
        loss_at_precision([LOGITS], [LOGITS * np.nan], "f16")


@pytest.mark.parametrize(
    ("values", "is_lost"),
    [([-80, -81, -79.5], True), ([-4, 0.5, 3], False), ([-80], False)],
    ids=["a-constant-would-pass", "far-apart", "one-value"],
)
def test_few_values_prove_nothing_if_the_tolerance_spans_them(values, is_lost):
    right = [np.float32(values)]
    assert loss_at_precision(right, right, "bf16").get("is_mostly_lost", False) == is_lost
