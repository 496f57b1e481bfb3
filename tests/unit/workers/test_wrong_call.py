"""Which of a case's calls a wrong answer is put down to."""

import pytest

from ireefleet_jobs.protocol.calls import BoundCall, Execution
from ireefleet_jobs.protocol.running import VerifyRequest
from ireefleet_jobs.tensors.signatures import Function
from ireefleet_workers.attempts.tensors import judge


@pytest.mark.parametrize("wrong", range(3))
def test_a_failed_assertion_is_put_down_to_its_own_call(wrong):
    function = Function(name="main", inputs=(), outputs=())
    calls = (BoundCall(function=function, inputs=()),) * 3
    execution = Execution(module="", parameters=(), driver=None, calls=calls, built=(function,) * 3)
    request = VerifyRequest(software={}, position="", execution=execution, conversions={})
    noted = [[{"kind": "expect_true", "operands": [{"number": int(n != wrong)}]}] for n in range(3)]
    verified, _ = judge(request, [[]] * 3, noted, [], open)
    assert verified.failure.call == wrong
