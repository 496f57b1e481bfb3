"""A benchmark that also checks verdicts must be able to fail."""

from pathlib import Path

import pytest
from support import ROOT

STOCK = [{"/suite/a": [None, "sha256:1", ""], "/suite/b": ["compile", None, "no such op"]}]
PASSED = {"outcome": "passed", "step": "verify", "artifact": "sha256:1", "message": ""}
FAILED = {"outcome": "error", "step": "compile", "artifact": None, "message": "error: no such op"}
A = {"program": "a", "target": "t", **PASSED}
B = {"program": "b", "target": "t", **FAILED}


@pytest.mark.parametrize(
    ("results", "count"),
    [
        ([A, B], 0),
        ([A | {"outcome": "mismatch"}, B], 1),
        ([A | {"artifact": "sha256:2"}, B], 1),
        ([A, B | {"message": "error: no such dialect"}], 1),
        ([A], 1),
    ],
)
def test_the_suite_benchmark_counts_every_difference(monkeypatch, results, count):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from suite import differences

    assert differences({"results": results}, Path("/suite"), STOCK) == count
