from importlib import import_module

import pytest

from ireefleet import Step
from ireefleet_jobs.protocol.registry import request_type
from ireefleet_jobs.spec.frontends import FRONTENDS


@pytest.mark.parametrize("step", Step)
def test_every_step_has_a_request_and_a_module_that_runs_it(step):
    kind = request_type(step)
    module = import_module(f"ireefleet_workers.steps.{kind.__module__.rpartition('.')[2]}")
    assert module.run.__annotations__["request"] is kind
    assert module.run.__annotations__["return"] is kind.answer_type
    assert kind.rank >= 0


def test_no_two_frontends_claim_one_suffix_but_that_of_python_whose_imports_decide():
    suffixes = [s for frontend in FRONTENDS.values() for s in frontend.suffixes if s != ".py"]
    assert len(suffixes) == len(set(suffixes))
