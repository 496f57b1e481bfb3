"""The labels that GitHub Actions and GitLab CI tell through the environment."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ireefleet_jobs.base.text import as_name
from ireefleet_jobs.spec.labels import BASE, BRANCH, COMMIT, MERGE_QUEUE, PULL_REQUEST, RUN


def ci_labels(environment: Mapping[str, str]) -> dict[str, str]:
    found = {}
    if environment.get("GITHUB_ACTIONS") == "true":
        found = _of_github(environment)
    elif environment.get("GITLAB_CI") == "true":
        found = _of_gitlab(environment)
    return {key: as_name(value) for key, value in found.items() if value}


def _of_github(environment: Mapping[str, str]) -> dict[str, str | None]:
    """Read GitHub's labels. A pull request's commit is its merge, which is what was tested."""
    get = environment.get
    kind, _, name = get("GITHUB_REF", "").removeprefix("refs/").partition("/")
    head = get("GITHUB_HEAD_REF")
    branch = name if kind == "heads" else None
    if not kind and get("GITHUB_REF_TYPE", "branch") == "branch":
        branch = get("GITHUB_REF_NAME")
    repository, run = get("GITHUB_REPOSITORY"), get("GITHUB_RUN_ID")
    server = get("GITHUB_SERVER_URL")
    labels = {
        COMMIT: get("GITHUB_SHA"),
        BRANCH: head or branch,
        # Some events of a pull request do not have its number in their environment.
        PULL_REQUEST: name.partition("/")[0] if kind == "pull" else head,
        RUN: server and repository and run and f"{server}/{repository}/actions/runs/{run}",
        BASE: get("GITHUB_BASE_REF"),
    }
    return labels | _of_a_request_in_disguise(environment, branch or "")


def _of_a_request_in_disguise(environment: Mapping[str, str], branch: str) -> dict[str, str | None]:
    """Give the labels of a run that tests a pull request, though its ref is that of a branch."""
    if queued := re.fullmatch(rf"{MERGE_QUEUE}(.+)/(?:pr-(\d+)-)?[^/]*", branch):
        return {BRANCH: None, BASE: queued[1], PULL_REQUEST: queued[2] or "queued"}
    event: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        event = json.loads(Path(environment.get("GITHUB_EVENT_PATH", "")).read_bytes())
    cause = event.get("workflow_run", {})
    if environment.get("GITHUB_EVENT_NAME") == "issue_comment":
        number = str(event.get("issue", {}).get("number", "comment"))
        return {COMMIT: None, BRANCH: None, BASE: branch, PULL_REQUEST: number}
    if cause.get("event", "").startswith(("pull_request", "merge_group")):
        head = {COMMIT: cause.get("head_sha"), BRANCH: cause.get("head_branch")}
        return head | {BASE: branch, PULL_REQUEST: head[BRANCH] or "run"}
    return {COMMIT: cause.get("head_sha"), BRANCH: cause.get("head_branch")} if cause else {}


def _of_gitlab(environment: Mapping[str, str]) -> dict[str, str | None]:
    get = environment.get
    of_a_ref = None if get("CI_COMMIT_TAG") else get("CI_COMMIT_REF_NAME")
    return {
        COMMIT: get("CI_COMMIT_SHA"),
        BRANCH: get("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME") or get("CI_COMMIT_BRANCH") or of_a_ref,
        PULL_REQUEST: get("CI_MERGE_REQUEST_IID"),
        BASE: get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME"),
        RUN: get("CI_PIPELINE_URL") or get("CI_JOB_URL"),
    }
