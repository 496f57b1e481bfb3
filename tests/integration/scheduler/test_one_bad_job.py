"""Wherever handling one job goes wrong, that job ends alone, and its neighbour's work goes on."""

import pytest
import sqlalchemy as sa
from stage import COMPILED, IMPORTED, VMVX, Stage
from support import adds, job_of, only

from ireefleet.executors.events import OrderReplied
from ireefleet.scheduler import task_table
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.planning import pipeline
from ireefleet_jobs.protocol.tasks import Reply

POISON = "poison"


def compile_only(name, constant):
    return job_of(adds(constant), target=VMVX | {"run": False}, program={"name": name})


def execute(store, *statements):
    with store.database.writing() as connection:
        for statement in statements:
            connection.execute(sa.text(statement))


def refusing(event, column):
    """The real database refuses the rows of that one job."""
    table = event.split()[-1]
    is_poisoned = f"NEW.{column} LIKE '%{POISON}%'"

    def arrange(store, _):
        if store.database.is_sqlite:
            body = "BEGIN SELECT RAISE(ABORT, 'refused'); END"
            execute(store, f"CREATE TRIGGER t BEFORE {event} WHEN {is_poisoned} {body}")
        else:
            execute(
                store, f"ALTER TABLE {table} ADD CHECK (NOT {is_poisoned.removeprefix('NEW.')})"
            )

    return arrange


def an_unreadable_definition(store, _):
    execute(store, f"UPDATE job_definitions SET body = '{{' WHERE body LIKE '%{POISON}%'")


def a_bug_in(module, name):
    def arrange(_, monkeypatch):
        sound = getattr(module, name)

        def buggy(*arguments):
            if POISON in repr(arguments):
                raise KeyError("a bug")
            return sound(*arguments)

        monkeypatch.setattr(module, name, buggy)

    return arrange


def finish_everything(stage):
    """All answers of a round arrive in one pass."""
    orders, answers = stage.step(), {"import": IMPORTED, "compile": COMPILED}
    while orders:
        replies = (
            Reply(
                answer=answers[each.request.step].replace(digest=each.job), command=each.submitter
            )
            for each in orders
        )
        orders = stage.step(
            *(OrderReplied(o.id, reply, []) for o, reply in zip(orders, replies, strict=True))
        )


@pytest.mark.parametrize(
    "arrange",
    [
        an_unreadable_definition,
        a_bug_in(pipeline, "compile_for"),
        a_bug_in(task_table, "final_answer"),
        refusing("INSERT ON tasks", "label"),
        refusing("UPDATE ON attempts", "command"),
        refusing("INSERT ON results", "body"),
    ],
)
def test_an_error_ends_its_own_job_as_ours_with_the_traceback(store, submit, monkeypatch, arrange):
    stage = Stage(store)
    before = submit(compile_only("before", 1.0))
    bad = submit(compile_only(POISON, 2.0), POISON)
    after = submit(compile_only("after", 3.0))
    arrange(store, monkeypatch)
    finish_everything(stage)

    report = store.views.report(bad)
    assert (only(report).outcome, only(report).owner) == ("internal_error", "ireefleet")
    assert (report.state, report.exit_status) == ("failed", 3)
    assert "Traceback" in store.records.attempts_of_result(only(report).id)[-1].log
    for job in (before, after):
        assert store.views.state(job) == "succeeded"
        assert [each.outcome for each in store.records.attempts_of_job(job)] == ["done", "done"]
    stage.restart()
    assert stage.step() == []


def test_text_that_a_database_cannot_hold_stops_nothing(store, submit):
    stage, job = Stage(store), submit(compile_only("net", 1.0))
    answer = COMPILED.replace(failure=Failure.of(Fault.DIAGNOSTIC, "a\0b"))
    stage.step(OrderReplied(stage.up_to_compile().id, Reply(answer=answer, log="a\0b\ud800"), []))
    assert only(store.views.report(job)).outcome == "error"
    assert store.records.attempts_of_job(job)[-1].log == "a\ufffdb?"
