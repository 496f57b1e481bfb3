"""`Fleet.verify`, references in memory, and reports in a notebook."""

import threading

import numpy as np
import pytest
from support import adds, job_of

from ireefleet import RequestError, SpecError, VerificationError

X = np.float32([1, 2])


def test_a_closure_is_the_reference_whatever_it_holds(fleet):
    lock, one = threading.Lock(), 1

    def reference(x):
        with lock:
            return x + one

    assert fleet.verify(adds(1.0), inputs=[X], reference=reference).results[0].outcome == "passed"


def test_without_inputs_the_reference_gets_the_default_ones(fleet):
    assert fleet.verify(adds(1.0), reference=lambda x: x + 1)
    with pytest.raises(VerificationError, match="mismatch") as raised:
        fleet.verify(adds(1.0), reference=lambda x: x + 1.01)
    assert isinstance(raised.value, AssertionError) and not raised.value.report


def test_what_nothing_checked_is_not_verified(fleet):
    with pytest.raises(VerificationError, match="ran, but was not verified"):
        fleet.verify(adds(1.0), inputs=[X])


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"reference": lambda x: 1 // 0}, r"ZeroDivisionError, at test_verify\.py"),
        ({"reference": lambda x: None}, "returns None"),
        ({"refrence": np.abs}, "Did you mean 'reference'"),
        ({"input": X}, "Did you mean 'inputs'"),
        ({"import_only": True}, "call `compile`"),
    ],
)
def test_a_wrong_call_is_told_what_is_wrong(fleet, keys, said):
    with pytest.raises((RequestError, SpecError), match=said):
        fleet.verify(adds(1.0), inputs=[X], **keys)


def test_a_notebook_shows_a_report_with_its_text_as_text(run):
    case = {"name": "<b>$x$", "inputs": "2xf32=1", "expect": "2xf32=5"}
    report = run(job_of(adds(1.0), case))
    page = report._repr_html_()
    assert "&lt;b&gt;$x$" in page and "<b>" not in page and "mismatch" in page
