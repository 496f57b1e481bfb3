"""The sizes of a module that generates, and its two times in a diff."""

import pytest
from made_up import report, timed

from ireefleet.reports.diffs import tally_of_changes
from ireefleet_jobs.changes.diffing import diff_reports
from ireefleet_jobs.changes.retiming import doubtful_pairs
from ireefleet_jobs.planning.generation import first_difference
from ireefleet_jobs.planning.prompts import sized_for
from ireefleet_jobs.protocol.prompts import PROMPT
from ireefleet_jobs.protocol.samples import PromptLimits
from ireefleet_jobs.resolve.job import JobCall, JobCase, Sample
from ireefleet_jobs.tensors.sources import LiteralTensor
from ireefleet_jobs.tensors.types import TensorType
from ireefleet_jobs.timing.speeds import compare_times
from ireefleet_jobs.workflows.bisect import result_like, worst_slowdown

DECODER = PromptLimits(has_encoder=False, most_positions=300, most_source_tokens=None)
ENCODER = PromptLimits(has_encoder=True, most_positions=None, most_source_tokens=100)


def case(type):
    prompt = LiteralTensor(type=TensorType.parse(type), values="0")
    calls = (JobCall(inputs={PROMPT: prompt}),)
    return JobCase(name=type, calls=calls, sample=Sample(text="a"), max_new_tokens=32)


@pytest.mark.parametrize(
    ("types", "stated", "limits", "length", "source", "problem"),
    [
        (["5xi64", "96xi64"], None, DECODER, 128, "None", ""),
        (["97xi64"], None, DECODER, 256, "None", ""),
        (["268xi64"], None, DECODER, 300, "None", ""),
        (["5xi64", "269xi64"], None, DECODER, 128, "None", "the model has 300 positions"),
        (["9xi64"], 40, DECODER, 40, "None", "the cache holds 40"),
        (["9xi64"], 301, DECODER, 301, "None", "Lower --cache-length"),
        (["33xi64"], None, ENCODER, 128, "1x64xi64", ""),
        (["99xi64", "101xi64"], None, ENCODER, 128, "1x100xi64", "encoder takes 100"),
        (["1x8x30xf32", "1x8x20xf32"], None, ENCODER, 128, "1x8x30xf32", "of the first case"),
    ],
)
def test_module_is_as_small_as_its_prompts_allow(types, stated, limits, length, source, problem):
    shape, (*others, last) = sized_for(list(map(case, types)), stated, limits)
    assert (shape.cache_length, str(shape.source)) == (length, source)
    assert not any(each.problem for each in others)
    assert problem in last.problem
    assert bool(problem) == bool(last.problem)


def test_texts_part_where_a_token_differs_or_one_ends():
    others = ([1, 2], [1, 3], [1], [1, 2, 3])
    assert [first_difference([1, 2], each) for each in others] == [None, 1, 1, 2]


def generating(token_ms, first_ms, artifact):
    first = timed(first_ms, artifact, part="the first token").timing
    return timed(token_ms, artifact, part="a token", first_token=first)


@pytest.mark.parametrize(
    ("token_ms", "first_ms", "slower"),
    [(10, 50, []), (20, 50, ["a token"]), (10, 100, ["the first token"])],
)
def test_either_time_fails_a_gate(token_ms, first_ms, slower):
    diff = diff_reports(
        report(generating(10, 50, "a")), report(generating(token_ms, first_ms, "b"))
    )
    assert [each.detail.partition(" was ")[0] for each in diff.of_kind("slower")] == slower
    assert diff.exit_status("slower") == len(slower)
    assert ("The time is the same for 1 case" in tally_of_changes(diff)) == (not slower)
    assert [each.part for each in diff.times] == ["a token", "the first token"]


def test_first_token_alone_is_retimed_and_bisected():
    old, new = generating(10, 50, "a"), generating(10, 60, "a")
    assert doubtful_pairs(report(old), report(new), 0.05) == [(old, new)]
    in_turns = report(new.replace(comparison=compare_times(new, old, 0.05)))
    diff = diff_reports(report(old), report(new), retimed=in_turns)
    assert [each.detail[:15] for each in diff.changes] == ["the first token"]
    symptom = worst_slowdown(in_turns)
    assert result_like(symptom, in_turns).comparison.ratio == pytest.approx(1.2)
