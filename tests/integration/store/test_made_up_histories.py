"""Over made-up histories, trend, diff, gate and history never contradict each other."""

import shutil
from contextlib import closing
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nightlies import Nightlies

from ireefleet.base.settings import Settings
from ireefleet.reports.junit import junit_xml
from ireefleet.store import Store
from ireefleet_jobs.results.administration import User
from ireefleet_jobs.results.filters import CaseFilter

pytestmark = pytest.mark.slow


FAILURES = ("mismatch", "error", "crash")
WORSE_THAN = {
    None: FAILURES,
    "passed": ("ran", *FAILURES),
    "ran": FAILURES,
    "mismatch": ("ran", "error", "crash"),
    "error": ("crash",),
    "crash": ("error",),
}
"""The outcomes that are worse than each. An `error` is at `compile`, and the others at `verify`."""

_OUTCOMES = st.sampled_from(["passed", "passed", "mismatch", "mismatch", "ran", "error", "crash"])
_JOBS = st.fixed_dictionaries(
    {
        "outcomes": st.fixed_dictionaries(
            {"a": _OUTCOMES, "b": _OUTCOMES}, optional={"c": _OUTCOMES}
        ),
        "name": st.sampled_from(["ops", "ops", "ops", "models"]),
        "by": st.sampled_from(["ci", "ci", "ci", "ci2", "mallory"]),
        "branch": st.sampled_from(["main", "main", "main", "dev"]),
        "kind": st.sampled_from(["push", "push", "push", "rerun", "request", "cancelled"]),
        "is_read_at_once": st.booleans(),
    }
)


def play(run, plans):
    """Run the jobs. Each comes back with its id and the place of its commit."""
    played = []
    for number, plan in enumerate(plans):
        keys = {key: plan[key] for key in ("name", "by", "branch")}
        pushes = [e for e in played if e["kind"] == "push" and keys.items() <= e.items()]
        commit = pushes[0]["commit"] if pushes and plan["kind"] == "rerun" else number
        kind = "push" if plan["kind"] == "rerun" and commit == number else plan["kind"]
        more = {
            "request": {"pull_request": "1", "base": "main"},
            "cancelled": {"state": "cancelled"},
        }
        outcomes = {f"{plan['name']}-{name}": each for name, each in plan["outcomes"].items()}
        id = run(outcomes, **keys, commit=f"c{commit}", **more.get(kind, {}))
        played.append(plan | {"id": id, "commit": commit, "kind": kind, "outcomes": outcomes})
        if plan["is_read_at_once"]:
            run.report(id)
    return played


def line_of_main(played, name):
    """By the manual's rules, oldest first."""
    fitting = [
        job
        for job in played
        if (job["name"], job["branch"]) == (name, "main")
        and job["by"] != "mallory"
        and job["kind"] in ("push", "rerun")
    ]
    return sorted(fitting, key=lambda job: job["commit"])


def check_gate(run, job, earlier):
    is_on_main = job["branch"] == "main" or job["kind"] == "request"
    line = [
        e
        for e in line_of_main(earlier, job["name"])
        if not is_on_main or e["commit"] <= job["commit"]
    ]
    judged = run.gate(job["id"])
    tags = {each.tag for each in ElementTree.fromstring(junit_xml(judged)).iter()}
    assert ("failure" in tags) == (judged.exit_status == 1)
    if not line:
        is_own = judged.diff and run.store.views.summary(judged.diff.before).submitter == job["by"]
        assert is_own or judged.exit_status or not set(job["outcomes"].values()) & set(FAILURES)
        return
    before = line[-1]["outcomes"]
    worse = {p for p, now in job["outcomes"].items() if now in WORSE_THAN[before.get(p)]}
    assert (judged.diff.before, judged.exit_status) == (line[-1]["id"], int(bool(worse)))
    if not is_on_main or (job["by"] == "mallory" and job["kind"] != "request"):
        return
    assert judged.previous == judged.diff.before
    words = {change.program: change.word for change in judged.changes}
    words |= {each.program: "known" for each in judged.diff.known}
    trends = {"broke": "new", "added-failing": "new", "fixed": "fixed", "known": "known"}
    for result in judged.results:
        otherwise = "different" if result.outcome in FAILURES else None
        assert result.trend == trends.get(words.get(result.program), otherwise)


def check_history(run, line):
    latest = {result.program: result for result in run.report(line[-1]["id"]).results}
    for program, outcome in line[-1]["outcomes"].items():
        wanted = CaseFilter(name=program, label="branch=main")
        history = run.store.history.verdicts(wanted, "ci")[0]
        if outcome not in FAILURES:
            assert (history.failing_since, latest[program].failing_since) == (None, None)
            continue
        since = latest[program].failing_since.job
        commits = {job["id"]: job["commit"] for job in line}
        assert commits[history.failing_since.job] == commits[since]
        if not any(job["kind"] == "rerun" for job in line):
            start = [job["id"] for job in line].index(since)
            has_failed = [job["outcomes"].get(program) in FAILURES for job in line]
            assert all(has_failed[start:]) and not (start and has_failed[start - 1])
            assert latest[program].failing_since.jobs == len(line) - start


@settings(max_examples=40)
@given(plans=st.lists(_JOBS, min_size=4, max_size=12))
def test_the_gate_passes_only_if_no_case_is_worse_and_all_else_agrees_with_it(
    tmp_path_factory, migrated_sqlite, plans
):
    shutil.copy(migrated_sqlite, home := tmp_path_factory.mktemp("history"))
    with closing(Store.open(Settings(home))) as store:
        for name in ("ci", "ci2"):
            store.tokens.add(User(name=name, speaks_for="main"), name)
        run = Nightlies(store, Settings(home))
        played = play(run, plans)
        for index, job in reversed(list(enumerate(played))):
            if job["kind"] != "cancelled":
                check_gate(run, job, played[:index])
        for name in ("ops", "models"):
            if line := line_of_main(played, name):
                check_history(run, line)
