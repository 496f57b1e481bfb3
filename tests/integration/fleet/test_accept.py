"""`accept` and `reference`: another question than closeness, and another source of answers."""

import numpy as np
import pytest
from support import adds, identity, job_of, only, repeat

from ireefleet import JobFailedError, SpecError

SAME = identity(["tensor<4x25xf32>"])
WANT = np.random.default_rng(0).permutation(100).reshape(4, 25).astype(np.float32) - 40
NOISY = WANT + np.random.default_rng(1).uniform(-0.2, 0.2, WANT.shape).astype(np.float32)
LAX = {"cosine": 0.01, "psnr": 0.01, "outliers": 0.99}


def changed(index, value):
    (array := WANT.copy())[index] = value
    return array


@pytest.mark.parametrize(
    ("got", "accept", "outcome"),
    [
        (NOISY, {"cosine": 0.9999, "top_k": 5, "psnr": 50}, "passed"),
        (NOISY, {"cosine": 0.999999}, "mismatch"),
        (NOISY, {"cosine": 0.99, "psnr": 60}, "mismatch"),
        (changed((2, WANT[2].argmin()), 99), {"top_k": 3}, "mismatch"),
        (changed((0, 0), 99), {"outliers": "1%"}, "passed"),
        (changed((0, slice(2)), 99), {"outliers": 0.01}, "mismatch"),
        (changed((0, 0), np.nan), LAX, "mismatch"),
        (changed((0, 0), np.inf), LAX, "mismatch"),
        (WANT * 0, {"psnr": 0.01}, "mismatch"),
        (NOISY, {"top_k": 25}, "mismatch"),
    ],
)
def test_accept_decides_here_and_in_the_reproducer(fleet, run, got, accept, outcome):
    result = only(run(job_of(SAME, {"inputs": got, "expect": WANT}, program={"accept": accept})))
    assert result.outcome == outcome, result.message
    assert repeat(fleet, result).returncode == (outcome == "mismatch")


def test_a_wrong_shape_never_passes_by_a_metric(run):
    result = only(run(job_of(SAME, {"inputs": WANT, "expect": WANT.reshape(25, 4), "accept": LAX})))
    assert (result.outcome, result.metrics) == ("mismatch", None)


def test_a_mismatch_says_which_accept_would_hold_and_that_one_does(run):
    case = {"inputs": NOISY, "expect": WANT}
    result = only(run(job_of(SAME, case)))
    assert "accept = { cosine = 0.99998, top_k = 5, psnr = 53 } would hold" in result.message
    error = np.sqrt(np.mean((NOISY - WANT) ** 2, axis=1)).max()
    assert result.metrics.psnr == pytest.approx(20 * np.log10(59 / error))
    accept = {"cosine": 0.99998, "top_k": 5, "psnr": 53}
    again = only(run(job_of(SAME, case | {"accept": accept})))
    assert (again.outcome, again.metrics) == ("passed", result.metrics)


MASKED = changed((0, 0), -1e9)


@pytest.mark.parametrize(
    ("got", "want", "accept"),
    [
        (WANT * 8, WANT, {"cosine": 0.99}),
        (np.where(MASKED < -1e8, MASKED, -WANT), MASKED, {"cosine": 0.99}),
        (WANT, WANT * 0 + 30, {"top_k": 1}),
    ],
    ids=["a wrong scale", "a wrong sign beside a mask", "a constant, whose top is anywhere"],
)
def test_no_accept_passes_what_its_metric_cannot_see(run, got, want, accept):
    result = only(run(job_of(SAME, {"inputs": got, "expect": want, "accept": accept})))
    assert result.outcome == "mismatch"


@pytest.mark.parametrize(
    ("got", "want", "accept", "said"),
    [
        (WANT * np.nan, WANT * np.nan, {"cosine": 0.99}, "NaN on both sides"),
        (WANT, None, {"cosine": 0.99}, "nothing to compare with"),
    ],
)
def test_an_accept_that_says_little_warns(run, got, want, accept, said):
    result = only(run(job_of(SAME, {"inputs": got, "expect": want, "accept": accept})))
    assert said in result.warnings[0]


def test_no_accept_is_suggested_for_a_wrong_scale(run):
    result = only(run(job_of(SAME, {"inputs": WANT * 100, "expect": WANT})))
    assert result.outcome == "mismatch" and "accept" not in result.message


@pytest.mark.parametrize(
    "answer", ["{'y': x + 1}", "x + 1 + 5j", "x + 1.5", "x.astype('i8') + 1 + 2**32"]
)
def test_an_answer_that_does_not_fit_the_outputs_is_never_made_to(run, tmp_path, answer):
    (tmp_path / "ref.py").write_text(f"def f(x): return {answer}")
    result = only(run(job_of(adds(1, "2xi32"), {"reference": f"{tmp_path}/ref.py:f"})))
    assert (result.outcome, result.step) == ("error", "reference")


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"accept": {}}, "at least one of cosine"),
        ({"accept": {"cosin": 0.9}}, "Did you mean 'cosine'"),
        ({"accept": {"cosine": 99}}, "less than or equal to 1"),
        ({"reference": __file__}, "as in ref.py:answer"),
        ({"reference": "absent.py:f"}, "does not exist"),
        ({"reference": {"target": "vmxv"}}, "Did you mean 'vmvx'"),
    ],
)
def test_what_cannot_be_meant_is_refused(fleet, keys, said):
    with pytest.raises(SpecError, match=said):
        fleet.submit(job_of(SAME, program=keys))


def test_a_numpy_function_is_the_reference(run, tmp_path):
    (tmp_path / "constants.py").write_text("ONE = 1\n")
    (tmp_path / "ref.py").write_text(
        "from constants import ONE\n"
        "def right(x): return x.astype('f8') + ONE\n"
        "def wrong(x): return x + 2\n"
        "def broken(x): return x[5]\n"
        "def two(x): return x, x\n"
    )
    names = ("right", "wrong", "broken", "two", "rigth")
    cases = [{"name": name, "reference": f"{tmp_path}/ref.py:{name}"} for name in names]
    right, wrong, broken, two, absent = run(job_of(adds(1.0), *cases)).results
    assert (right.outcome, right.metrics.outliers, wrong.outcome) == ("passed", 0, "mismatch")
    assert {(each.outcome, each.step) for each in (broken, two, absent)} == {("error", "reference")}
    assert "ref.py:4: IndexError" in broken.message and "returns 2 values" in two.message
    assert "Did you mean 'right'" in absent.message


def test_another_target_is_the_reference(run):
    """Only with the flag does the sum have 32 bits, which cannot hold it."""
    source = adds(2**31 - 1, "2xi64")
    narrow = {"name": "narrow", "flags": "--iree-input-demote-i64-to-i32"}
    job = job_of(
        source,
        {"inputs": "2xi64=1 2"},
        target=[{}, {"device": "vmvx"}, narrow],
        program={"reference": {"target": "cpu"}},
    )
    assert [each.outcome for each in run(job).results] == ["ran", "passed", "mismatch"]


def test_a_reference_that_does_not_run_is_no_verdict_on_the_target(run):
    source = adds(1.0, "2xf16")
    result = only(run(job_of(source, program={"reference": {"target": "vmvx"}})))
    assert (result.outcome, result.step) == ("error", "reference")
    assert result.message.startswith("The reference, vmvx, gives")


def test_the_options_reach_the_program(fleet_cli, tmp_path):
    (tmp_path / "add.mlir").write_text(adds(1.0, "64xf32"))
    (tmp_path / "ref.py").write_text("def near(x): return x + 1.001\n")
    options = ("--reference", "ref.py:near", "--input", "64xf32=random")
    done = fleet_cli(
        "run", "add.mlir", *options, "--accept", "cosine=0.999,top_k=3", "--accept", "psnr=40"
    )
    assert done.returncode == 0 and "passed" in done.stdout
    refused = fleet_cli("run", "add.mlir", "--accept", "cosine")
    assert refused.returncode == 2 and "--accept" in refused.stderr


def test_raise_for_status_names_what_was_unexpected(run):
    good = run(job_of(adds(1.0), {"inputs": "2xf32=1", "expect": "2xf32=2"}))
    assert good.raise_for_status() is good
    with pytest.raises(JobFailedError, match=r"on cpu: mismatch at verify\. output 0") as raised:
        run(job_of(adds(1.0), {"inputs": "2xf32=1", "expect": "2xf32=3"})).raise_for_status()
    assert raised.value.report.exit_status == 1
