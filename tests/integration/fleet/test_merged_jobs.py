"""Several job files or specs in one job: each one's settings hold for its own programs alone."""

import pytest
from support import adds, job_of

from ireefleet import JobSpec, SpecError
from ireefleet_jobs.spec.job_spec import SETTINGS_OF_A_JOB_OR_PROGRAM

RIGHT = {"inputs": "2xf32=1", "expect": "2xf32=2"}
WRONG = RIGHT | {"expect": "2xf32=0"}


@pytest.fixture(params=["special first", "special last"])
def both(request, run):
    """The results of a spec with these settings, and of one with none."""

    def both(case, **settings):
        specs = [
            job_of(adds(1.0), case, program={"name": "special"}, **settings),
            job_of(adds(1.0), case, program={"name": "plain"}),
        ]
        report = run(*specs[:: 1 if request.param == "special first" else -1])
        by_name = {result.program: result for result in report.results}
        return by_name["special"], by_name["plain"], report

    return both


def test_the_merge_knows_every_key_of_a_job():
    own_to_a_merge = {"format", "name", "labels", "limits", "target", "program"}
    assert set(JobSpec.model_fields) == own_to_a_merge | set(SETTINGS_OF_A_JOB_OR_PROGRAM)


def test_import_only_hides_no_wrong_case_of_another_file(both):
    special, plain, report = both(WRONG, import_only=True)
    assert (special.step, plain.outcome, report.exit_status) == ("import", "mismatch", 1)


def test_keep_outputs(both):
    special, plain, _ = both(RIGHT, keep_outputs=True)
    assert (len(special.outputs), len(plain.outputs)) == (1, 0)


def test_limits_and_targets(both):
    special, plain, _ = both(
        RIGHT, limits={"memory": "2MiB"}, target={"device": "vmvx"}, cache=False
    )
    assert (special.target, special.outcome) == ("vmvx", "out_of_memory")
    assert (plain.target, plain.outcome) == ("cpu", "passed")


def test_cache(both, run):
    run(job_of(adds(1.0), RIGHT))
    compiles = both(RIGHT, cache=False)[2].steps["compile"]
    assert (compiles.ran, compiles.cached) == (1, 1)


def test_a_merged_job_has_the_labels_of_all_and_refuses_two_values_of_one(fleet):
    def part(name, **labels):
        program = {"name": name, "source": "func.func @f() { return }"}
        return JobSpec(program=[program], labels=labels, import_only=True)

    assert fleet.submit(part("a", x="1"), part("b", y="2")).wait().labels == {"x": "1", "y": "2"}
    with pytest.raises(SpecError, match="label 'x' different values"):
        fleet.submit(part("a", x="1"), part("b", x="2"))
