"""Models as they were published."""

import pytest


@pytest.mark.long
def test_minilm_passes_as_published_at_two_sequence_lengths(example):
    results = example("onnx", "minilm").results
    assert [(result.outcome, result.warnings) for result in results] == [("passed", [])] * 2
