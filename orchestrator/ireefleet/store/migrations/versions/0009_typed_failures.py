"""Move what earlier releases kept in messages and packed names into fields of its own.

Failures get a summary, a code, a call and a location. Results get their shapes, outputs their call,
and conclusions their kind. The table of explanations comes to serve every workflow.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"

_CODES_OF_REVISION_1 = {
    "error": "refused",
    "mismatch": "wrong_output",
    "crash": "crash",
    "timeout": "time_limit",
    "out_of_memory": "memory_limit",
    "unplaceable": "no_device",
    "lost": "node_lost",
    "cancelled": "cancelled",
}
_SHAPES = re.compile(r"(?:^|\+)((?:(?:[su]?i|b?f)\d+\+)*\d+x[^=]*)$")
_Json = dict[str, Any]


def upgrade() -> None:
    has_old_fields = "has_failed OR step IN ('benchmark', 'compare')"
    _rewrite("tasks", "id", "answer", has_old_fields, _upgrade_answer)
    has_packed_names = """body LIKE '%"variant"%' OR body LIKE '%"call %'"""
    _rewrite("results", "id", "body", has_packed_names, _upgrade_result)
    _rewrite("job_definitions", "job_id", "body", """body LIKE '%"subjects"%'""", _upgrade_job)
    _rewrite("jobs", "id", "conclusion", "conclusion IS NOT NULL", _upgrade_conclusion)
    op.create_table(
        "workflow_results",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("result_id", "job_id", "kind")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_workflow_results_job_id"),
        sa.PrimaryKeyConstraint("result_id", "job_id", name="pk_workflow_results"),
    )
    op.execute("INSERT INTO workflow_results SELECT result_id, job_id, 'explain' FROM explanations")
    op.drop_table("explanations")


def _rewrite(
    name: str, key: str, column: str, condition: str, change: Callable[[_Json], None]
) -> None:
    connection = op.get_bind()
    table = sa.table(name, sa.column(key), sa.column(column))
    for each in connection.scalars(sa.select(table.c[key]).where(sa.text(condition))).all():
        is_the_row = table.c[key] == each
        if text := connection.scalar(sa.select(table.c[column]).where(is_the_row)):
            value = json.loads(text)
            change(value)
            compact = json.dumps(value, separators=(",", ":"))
            connection.execute(sa.update(table).where(is_the_row).values({column: compact}))


def _upgrade_answer(answer: _Json) -> None:
    if "camps" in answer:
        answer["groups"] = answer.pop("camps")
    for each in (answer, *answer.get("entries", ())):
        if each.get("failure"):
            _upgrade_failure(each["failure"])


def _upgrade_failure(failure: _Json) -> None:
    if "code" not in failure:
        if failure.get("from_outside"):
            failure["outcome"] = "lost"
        failure["code"] = _CODES_OF_REVISION_1[failure["outcome"]]
    message = failure.pop("message")
    failure["summary"], _, failure["detail"] = message.partition("\n")
    failure["call"] = _call_in(message)
    if place := re.match(r"(?:\./)?(.+?):(\d{1,9}):(\d{1,9}): error", message[:400]):
        failure["location"] = {"file": place[1], "line": int(place[2]), "column": int(place[3])}


def _upgrade_result(result: _Json) -> None:
    if shapes := _SHAPES.search(result.get("variant") or ""):
        result["shapes"] = shapes[1]
    for output in result.get("outputs", ()):
        output["call"] = _call_in(output.get("name", ""))


def _upgrade_job(job: _Json) -> None:
    if not job.get("workflow") or job["workflow"]["kind"] != "explain":
        return
    definition = job["workflow"]["definition"]
    definition["failures"] = definition.pop("subjects")
    for failed in definition["failures"]:
        result = failed["result"]
        _upgrade_result(result)
        _upgrade_answer(failed["imported"])
        of_the_result = {key: result[key] for key in ("outcome", "message")}
        of_the_result["code"] = result.get("code") or "refused"
        failed["failure"] = failed.pop("compile_failure", None) or of_the_result
        _upgrade_failure(failed["failure"])


def _upgrade_conclusion(conclusion: _Json) -> None:
    conclusion["kind"] = "explain" if "explanations" in conclusion["details"] else "bisect"


def _call_in(text: str) -> int:
    named = re.match(r"call (\d+) \(", text)
    return int(named[1]) - 1 if named else 0
