import pytest

from ireefleet import Step
from ireefleet_jobs.protocol.records import REQUEST_TYPES
from ireefleet_jobs.spec.frontends import FRONTENDS
from ireefleet_workers.steps import function_for


@pytest.mark.parametrize("step", Step)
def test_every_step_has_a_request_and_a_function_that_runs_it(step):
    kind = REQUEST_TYPES[step]
    function = function_for(kind)
    assert function.__annotations__["request"] is kind
    assert function.__annotations__["return"] is kind.answer_type
    assert kind.rank >= 0


def test_no_two_frontends_claim_one_suffix_but_that_of_python_whose_imports_decide():
    suffixes = [s for frontend in FRONTENDS.values() for s in frontend.suffixes if s != ".py"]
    assert len(suffixes) == len(set(suffixes))
