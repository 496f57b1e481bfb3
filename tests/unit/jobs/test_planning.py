"""What a plan asks for and concludes, given canned answers."""

import pytest
from canned import TELLING, CannedFleet, function, job_of, node, referenced, verified

from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.protocol.building import Compiled, Imported
from ireefleet_jobs.protocol.records import REQUEST_TYPES
from ireefleet_jobs.protocol.running import Compared, Referenced, Verified
from ireefleet_jobs.protocol.tasks import Answer

MLIR = '[[program]]\nsource = "a.mlir"\n'
ONNX = '[[program]]\nsource = "a.onnx"\n'
CASE = '[[program.case]]\ninputs = ["4xf32=1"]\nexpect = ["4xf32=2"]\n'
TWO_TARGETS = """
[[target]]
name = "plain"
device = "cpu"
[[target]]
name = "tiled"
device = "cpu"
flags = ["--iree-llvmcpu-enable-ukernels=all"]
"""
ON_EACH_DEVICE = '[[target]]\ndevice = "cpu"\nspread = "each-device"\n'
TWO_NODES = [node("one"), node("two")]


@pytest.fixture
def job(tmp_path):
    return lambda text: job_of(text, tmp_path)


def failing(kind, code, words="It went wrong.", when=lambda request, device: True):
    answer = kind(failure=Failure.of(code, words))
    return lambda request, device: answer if when(request, device) else None


def outcomes(results):
    return [(result.outcome, result.step) for result in results]


def test_a_case_is_imported_compiled_and_verified(job):
    fleet = CannedFleet()
    assert outcomes(fleet.run(job(MLIR + CASE))) == [("passed", "verify")]
    assert [each.step for each in fleet.asked] == ["import", "compile", "verify"]


def test_a_run_that_nothing_was_compared_with_has_not_passed(job):
    assert outcomes(CannedFleet().run(job(MLIR))) == [("ran", "verify")]


def test_a_framework_gives_the_expected_outputs(job):
    fleet = CannedFleet()
    assert outcomes(fleet.run(job(ONNX))) == [("passed", "verify")]
    [asked], [run] = fleet.requests(Step.REFERENCE), fleet.requests(Step.VERIFY)
    assert run.execution.calls[0].expect == referenced(asked).outputs[0]


def test_stated_outputs_are_not_asked_of_the_framework(job):
    fleet = CannedFleet()
    fleet.run(job(ONNX + CASE))
    assert not fleet.requests(Step.REFERENCE)


def test_cases_share_one_module_and_equal_cases_both_run(job):
    fleet = CannedFleet()
    assert len(fleet.run(job(MLIR + CASE * 3))) == 3
    assert (len(fleet.requests(Step.COMPILE)), len(fleet.requests(Step.VERIFY))) == (1, 3)


def test_targets_share_the_import_and_the_input_phase(job):
    fleet = CannedFleet()
    fleet.run(job(TWO_TARGETS + MLIR + CASE))
    counts = [len(fleet.requests(step)) for step in (Step.IMPORT, Step.LOWER, Step.COMPILE)]
    assert counts == [1, 1, 2]
    assert all(each.lowered for each in fleet.requests(Step.COMPILE))


def test_another_job_shares_the_compile_but_never_the_run(job):
    first, second = CannedFleet(), CannedFleet()
    first.run(job(MLIR + CASE), "first")
    second.run(job(MLIR + CASE), "second")
    shared = [a.step for a, key in zip(first.asked, first.keys, strict=True) if key in second.keys]
    assert shared == ["import", "compile"]


def test_a_new_revision_of_a_step_changes_its_key_alone(job, monkeypatch):
    before, after = CannedFleet(), CannedFleet()
    before.run(job(MLIR + CASE))
    monkeypatch.setattr(REQUEST_TYPES[Step.COMPILE], "revision", 1000)
    after.run(job(MLIR + CASE))
    assert [a == b for a, b in zip(before.keys, after.keys, strict=True)] == [True, False, True]


def test_the_order_of_answers_changes_no_result(job):
    large = job(TWO_TARGETS + ONNX + MLIR.replace("source", 'name = "b"\nsource') + CASE * 3)
    assert CannedFleet().run(large) == CannedFleet().run(large, newest_first=True)


@pytest.mark.parametrize(
    ("code", "outcome"),
    [
        (Fault.DIAGNOSTIC, "error"),
        (Fault.CRASH, "crash"),
        (Fault.TIME_LIMIT, "timeout"),
        (Fault.NODE_LOST, "lost"),
    ],
)
def test_a_failed_compile_ends_every_case_and_runs_none(job, code, outcome):
    fleet = CannedFleet(answers={Step.COMPILE: failing(Compiled, code)})
    assert outcomes(fleet.run(job(MLIR + CASE * 2))) == [(outcome, "compile")] * 2
    assert not fleet.requests(Step.VERIFY)
    assert bool(fleet.requests(Step.REPRODUCE)) == (code is Fault.CRASH)


def test_mlir_that_we_cannot_read_is_still_given_to_the_compiler(job):
    unread = Imported(name="a.mlir", digest="sha256:0", failure=Failure.of(Fault.DIAGNOSTIC, "No."))
    fleet = CannedFleet(answers={Step.IMPORT: lambda *_: unread})
    assert outcomes(fleet.run(job(MLIR + CASE))) == [("passed", "verify")]


def test_a_case_that_does_not_fit_its_function_never_runs(job):
    fleet = CannedFleet(functions=(function("3xf32"),))
    [result] = fleet.run(job(MLIR + CASE))
    assert (result.outcome, result.cause) == ("error", "the case does not fit its function")
    assert not fleet.requests(Step.VERIFY)


def test_a_frontend_that_no_node_has_is_no_fault_of_the_program(job):
    fleet = CannedFleet(nodes=[node("one", frontends=["mlir"])])
    assert outcomes(fleet.run(job(ONNX))) == [("unplaceable", "import")]
    assert not fleet.asked


def test_a_toolchain_that_cannot_be_installed_ends_the_job_before_any_import(job):
    fleet = CannedFleet(answers={Step.INSTALL: failing(Answer, Fault.REFUSED)})
    results = fleet.run(job('[[target]]\ndevice = "cpu"\ntoolchain = "3.9.0"\n' + MLIR + CASE))
    assert outcomes(results) == [("error", "install")]
    assert [each.step for each in fleet.asked] == ["install"]


def refuses_dynamic_shapes(code):
    """Only the module that was imported by the stock route, which is the first, fails."""
    sources = []

    def is_stock(request, _):
        sources.append(request.files)
        return request.files == sources[0]

    answers = {Step.COMPILE: failing(Compiled, code, when=is_stock)}
    return CannedFleet(functions=(function("?xf32"),), answers=answers)


def test_a_refused_dynamic_model_is_pinned_to_each_case_and_says_so(job):
    results = refuses_dynamic_shapes(Fault.DIAGNOSTIC).run(job(ONNX))
    assert [(r.outcome, r.shapes) for r in results] == [("passed", "2xf32"), ("passed", "5xf32")]
    assert all("only the shapes" in " ".join(each.warnings) for each in results)


@pytest.mark.parametrize("code", [Fault.TIME_LIMIT, Fault.MEMORY_LIMIT, Fault.NODE_LOST])
def test_only_a_refusal_is_worth_another_route(job, code):
    fleet = refuses_dynamic_shapes(code)
    assert {result.code for result in fleet.run(job(ONNX))} == {code}
    assert len(fleet.requests(Step.COMPILE)) == 1


def test_a_reference_that_fails_is_the_verdict_and_nothing_runs(job):
    fleet = CannedFleet(answers={Step.REFERENCE: failing(Referenced, Fault.REFUSED)})
    assert outcomes(fleet.run(job(ONNX))) == [("error", "reference")]
    assert not fleet.requests(Step.VERIFY)


@pytest.mark.parametrize(("dull_draws", "outcome"), [(2, "passed"), (100, "ran")])
def test_inputs_are_drawn_until_they_prove_something(job, dull_draws, outcome):
    def reference(request, _):
        is_dull = len(fleet.requests(Step.REFERENCE)) <= dull_draws
        return referenced(request, TELLING.replace(is_constant=is_dull))

    fleet = CannedFleet(answers={Step.REFERENCE: reference})
    assert outcomes(fleet.run(job(ONNX))) == [(outcome, "verify")]
    if outcome == "passed":
        [run], draws = fleet.requests(Step.VERIFY), fleet.requests(Step.REFERENCE)
        assert len(draws) == dull_draws + 1
        assert run.execution.calls[0].inputs == draws[-1].calls[0].inputs


def wrong_on(*devices, words="Output 0 is wrong."):
    answer = failing(Verified, Fault.WRONG_OUTPUT, words, lambda _, device: device in devices)
    return CannedFleet(nodes=TWO_NODES, answers={Step.VERIFY: answer})


@pytest.mark.parametrize(
    ("devices", "code", "blame"),
    [
        (["one/cpu"], Fault.FAILS_ONLY_HERE, "only-here"),
        (["one/cpu", "two/cpu"], Fault.WRONG_OUTPUT, "everywhere"),
    ],
)
def test_a_peer_tells_a_faulty_device_from_a_faulty_module(job, devices, code, blame):
    [result] = wrong_on(*devices).run(job(MLIR + CASE))
    assert (result.outcome, result.code, result.blame) == ("mismatch", code, blame)


def test_trouble_of_ours_on_the_peer_blames_nothing(job):
    def verify(_, device):
        code = Fault.WRONG_OUTPUT if device == "one/cpu" else Fault.NODE_LOST
        return Verified(failure=Failure.of(code, "No."))

    [result] = CannedFleet(nodes=TWO_NODES, answers={Step.VERIFY: verify}).run(job(MLIR + CASE))
    assert (result.code, result.blame) == (Fault.WRONG_OUTPUT, None)


@pytest.mark.parametrize(("code", "expected"), [(Fault.CRASH, True), (Fault.NODE_LOST, False)])
def test_only_a_fault_of_the_program_is_an_expected_failure(job, code, expected):
    fleet = CannedFleet(answers={Step.COMPILE: failing(Compiled, code)})
    [result] = fleet.run(job(MLIR + 'xfail = { cpu = "compile" }\n' + CASE))
    assert result.as_expected == expected


@pytest.mark.parametrize(("groups", "outcome"), [([[0, 1]], "ran"), ([[0], [1]], "disagreed")])
def test_devices_are_held_against_each_other_when_nothing_is_expected(job, groups, outcome):
    answers = {Step.VERIFY: verified, Step.COMPARE: lambda *_: Compared(groups=groups)}
    fleet = CannedFleet(nodes=TWO_NODES, answers=answers)
    assert outcomes(fleet.run(job(ON_EACH_DEVICE + MLIR))) == [(outcome, "verify")] * 2
    assert len(fleet.requests(Step.COMPARE)) == 1


def test_a_target_for_each_architecture_builds_once_for_each(job):
    fleet = CannedFleet(nodes=[*TWO_NODES, node("three", arch="skylake")])
    results = fleet.run(job(ON_EACH_DEVICE.replace("each-device", "each-arch") + MLIR + CASE))
    assert sorted(result.arch for result in results) == ["skylake", "znver4"]
    assert len(fleet.requests(Step.COMPILE)) == 2
