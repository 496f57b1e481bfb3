import json

import pytest

from ireefleet import JobSpec, SpecError
from ireefleet.submission.ci_labels import ci_labels
from ireefleet_jobs.spec.labels import is_experiment, parse_labels

GITHUB = {
    "GITHUB_ACTIONS": "true",
    "GITHUB_SHA": "abc",
    "GITHUB_SERVER_URL": "https://example.test",
    "GITHUB_REPOSITORY": "o/r",
    "GITHUB_RUN_ID": "7",
    "GITHUB_HEAD_REF": "",
}
GITLAB = {"GITLAB_CI": "true", "CI_COMMIT_SHA": "abc", "CI_PIPELINE_URL": "https://example.test/7"}
RUNS = {"GITHUB_ACTIONS": "https://example.test/o/r/actions/runs/7"}


@pytest.mark.parametrize(
    ("environment", "labels"),
    [
        (GITHUB | {"GITHUB_REF": "refs/heads/fix/a"}, {"branch": "fix/a"}),
        (GITHUB | {"GITHUB_REF": "refs/tags/main", "GITHUB_REF_NAME": "main"}, {}),
        (
            GITHUB | {"GITHUB_REF": "refs/pull/12/merge", "GITHUB_HEAD_REF": "main"},
            {"branch": "main", "pull_request": "12"},
        ),
        (GITLAB | {"CI_COMMIT_BRANCH": "main"}, {"branch": "main"}),
        (GITLAB | {"CI_COMMIT_TAG": "v1", "CI_COMMIT_REF_NAME": "v1"}, {}),
        (
            GITLAB | {"CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "x", "CI_MERGE_REQUEST_IID": "3"},
            {"branch": "x", "pull_request": "3"},
        ),
    ],
)
def test_ci_gives_the_commit_the_branch_and_the_run(environment, labels):
    run = RUNS.get(next(iter(environment)), "https://example.test/7")
    assert ci_labels(environment) == {"commit": "abc", "run": run, **labels}
    assert ci_labels(dict(list(environment.items())[1:])) == {}


@pytest.mark.parametrize(
    ("more", "event", "number"),
    [
        ({"GITHUB_REF": "refs/heads/gh-readonly-queue/main/pr-12-0abc"}, {}, "12"),
        ({"GITHUB_EVENT_NAME": "issue_comment"}, {"issue": {"number": 12}}, "12"),
        ({"GITHUB_EVENT_NAME": "issue_comment"}, None, "comment"),
        ({}, {"workflow_run": {"event": "pull_request", "head_branch": "main"}}, "main"),
        ({"GITHUB_HEAD_REF": "fix", "GITHUB_BASE_REF": "main"}, {}, "fix"),
    ],
)
def test_a_pull_request_is_known_for_one_whatever_its_ref(tmp_path, more, event, number):
    if event is not None:
        (tmp_path / "event.json").write_text(json.dumps(event))
    on_main = {"GITHUB_REF": "refs/heads/main", "GITHUB_EVENT_PATH": f"{tmp_path}/event.json"}
    labels = ci_labels(GITHUB | on_main | more)
    assert (is_experiment(labels), labels["base"], labels["pull_request"]) == (True, "main", number)


def test_a_value_is_text_and_may_hold_anything_on_one_line():
    assert parse_labels([" a = b=c, d "]) == {"a": "b=c, d"}
    assert JobSpec(labels={"build": 12, "ok": True}, program=[]).labels == {
        "build": "12",
        "ok": "true",
    }


@pytest.mark.parametrize(
    ("labels", "problem"),
    [
        ({"a b": "c"}, "cannot be a label's key"),
        ({"a": " "}, "is empty"),
        ({"a": "b\nc"}, "on one line"),
        ({"version": 3.10}, "text in quotes"),
        ({f"k{n}": "v" for n in range(33)}, "the limit is 32"),
        (["branch=main"], "must be a table"),
    ],
)
def test_a_wrong_label_is_refused_with_its_cause(labels, problem):
    with pytest.raises(SpecError, match=problem):
        JobSpec(labels=labels, program=[])
