"""A reproducer's script counts only its own fault as the fault."""

import subprocess

import pytest
from made_up import result

from ireefleet.reports.explanation_folder import recognition

MISSING = "iree-compile: could not open small.mlir: No such file or directory"


def counts(failed, said, status=1):
    script = f"said=$1 status=$2\n{recognition(failed, [])}\nexit 2"
    return subprocess.run(["sh", "-c", script, "sh", said, str(status)]).returncode == 1


@pytest.mark.parametrize("step", ["import", "compile", "verify"])
@pytest.mark.parametrize(
    "outcome", ["error", "crash", "timeout", "mismatch", "disagreed", "out_of_memory"]
)
def test_a_missing_file_is_never_the_fault(outcome, step):
    assert not counts(result(outcome, step=step, message="Words that no tool printed."), MISSING)


def test_a_lack_of_memory_is_known_by_our_limit_and_by_the_runtimes_refusal():
    for said in ("It used more than 1000 bytes of memory.", "RESOURCE_EXHAUSTED; allocating"):
        assert counts(result("out_of_memory"), said)
