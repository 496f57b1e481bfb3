"""The labels that GitHub Actions and GitLab CI tell through the environment."""

from collections.abc import Mapping

from ireefleet_jobs.base.text import as_name
from ireefleet_jobs.spec.labels import BRANCH, COMMIT, PULL_REQUEST, RUN


def ci_labels(environment: Mapping[str, str]) -> dict[str, str]:
    found = {}
    if environment.get("GITHUB_ACTIONS") == "true":
        found = _of_github(environment)
    elif environment.get("GITLAB_CI") == "true":
        found = _of_gitlab(environment)
    return {key: as_name(value) for key, value in found.items() if value}


def _of_github(environment: Mapping[str, str]) -> dict[str, str | None]:
    """In a pull request, the commit is the one that merges it, which is what was tested."""
    get = environment.get
    kind, _, name = get("GITHUB_REF", "").removeprefix("refs/").partition("/")
    head = get("GITHUB_HEAD_REF")
    branch = name if kind == "heads" else None
    if not kind and get("GITHUB_REF_TYPE", "branch") == "branch":
        branch = get("GITHUB_REF_NAME")
    repository, run = get("GITHUB_REPOSITORY"), get("GITHUB_RUN_ID")
    server = get("GITHUB_SERVER_URL")
    return {
        COMMIT: get("GITHUB_SHA"),
        BRANCH: head or branch,
        # Some events of a pull request do not have its number in their environment.
        PULL_REQUEST: name.partition("/")[0] if kind == "pull" else head,
        RUN: server and repository and run and f"{server}/{repository}/actions/runs/{run}",
    }


def _of_gitlab(environment: Mapping[str, str]) -> dict[str, str | None]:
    get = environment.get
    of_a_ref = None if get("CI_COMMIT_TAG") else get("CI_COMMIT_REF_NAME")
    return {
        COMMIT: get("CI_COMMIT_SHA"),
        BRANCH: get("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME") or get("CI_COMMIT_BRANCH") or of_a_ref,
        PULL_REQUEST: get("CI_MERGE_REQUEST_IID"),
        RUN: get("CI_PIPELINE_URL") or get("CI_JOB_URL"),
    }
