import pytest
from stage import VMVX, Stage
from support import adds, job_of

from ireefleet import Bisection, RequestError, SpecError
from ireefleet.reports.html import html_report
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.planning.flow import Gather, RunJob
from ireefleet_jobs.resolve.job import Job
from ireefleet_jobs.results.filters import JobFilter
from ireefleet_jobs.results.report import Conclusion
from ireefleet_jobs.spec.requests import WorkflowRequest
from ireefleet_jobs.workflows import WORKFLOWS
from ireefleet_jobs.workflows.workflow import Workflow

SPEC = job_of(adds(1.0), target=VMVX)


@pytest.fixture
def stage(store):
    return Stage(store)


def bisecting(good="3.9", bad="3.14.0", **more):
    return WorkflowRequest(kind="bisect", settings={"good": good, "bad": bad, **more})


def failing(**versions_by_step):
    def answer_for(order):
        request = order.request
        if request.toolchain.name in versions_by_step.get(request.step, ()):
            return request.answer_type(failure=Failure.of(Fault.DIAGNOSTIC, "It broke."))
        return None

    return answer_for


BROKEN_FROM_3_12 = failing(compile=["3.12.0", "3.13.0", "3.14.0"])


def test_a_bisection_goes_on_under_new_schedulers_and_tries_each_toolchain_once(
    stage, store, submit
):
    job = submit(SPEC, workflow=bisecting())
    while not store.views.state(job).is_finished:
        orders = []
        for _ in range(4):
            orders = stage.work(orders, BROKEN_FROM_3_12)
        stage.restart()
    report = store.views.report(job)
    found = Bisection.model_validate(report.conclusion.details)
    assert (found.last_good, found.first_bad, report.exit_status) == ("3.11.0", "3.12.0", 0)
    assert store.records.result(found.result.id)[1].toolchain == "3.12.0"
    others = [each.id for each in store.views.latest(JobFilter()) if each.id != job]
    assert sorted(others) == sorted(trial.job for trial in found.trials)


@pytest.mark.parametrize(
    ("answer_for", "status", "text"),
    [
        (failing(), 1, "3.14.0 passes too"),
        (failing(install=["3.9.0"]), 2, "3.9.0 could not be tested"),
        (failing(install=["3.13.0"], compile=["3.14.0"]), 0, "3.13.0 could not be tested"),
    ],
)
def test_the_conclusion_decides_the_exit_status(stage, submit, answer_for, status, text):
    report = stage.finish(submit(SPEC, workflow=bisecting()), answer_for)
    assert (report.exit_status, report.state == "succeeded") == (status, status == 0)
    assert text in report.conclusion.text


def test_cancelling_a_workflow_cancels_its_jobs_and_a_retry_starts_it_again(stage, store, submit):
    job = submit(SPEC, workflow=bisecting())
    stage.step()
    orders = stage.step()
    assert "It waits for its jobs" in store.views.progress(job).waiting
    store.jobs.cancel(job)
    assert [each.state for each in store.views.latest(JobFilter())] == ["cancelled"] * 3
    stage.step()
    assert sorted(stage.last.aborts) == sorted(order.id for order in orders)
    store.jobs.retry(job)
    report = stage.finish(job, BROKEN_FROM_3_12, orders)
    assert report.conclusion.details["first_bad"] == "3.12.0"


@pytest.mark.parametrize(
    ("workflow", "error", "message"),
    [
        (bisecting(bad="v3.9.0"), RequestError, "are the same"),
        (bisecting(good="3.1"), SpecError, "too old"),
        (bisecting(good="mine"), RequestError, "--between"),
        (bisecting(best="3.10"), SpecError, "unknown key 'best'"),
        (WorkflowRequest(kind="bissect"), SpecError, "Did you mean 'bisect'"),
    ],
)
def test_a_workflow_that_cannot_work_is_refused_at_once(submit, workflow, error, message):
    with pytest.raises(error, match=message):
        submit(SPEC, workflow=workflow)


def test_a_new_workflow_is_one_class_and_one_row(stage, submit, monkeypatch):
    class Repeat(Workflow):
        job: Job

        @classmethod
        def prepare(cls, inputs):
            return cls(name="repeat", priority=0, job=inputs.resolver.job())

        def run(self):
            def once(number):
                report = yield RunJob(str(number), self.job)
                return f"{number} {report.state}"

            def twice(first):
                return (yield Gather([once(first), once(first + 1)]))

            gathered = yield Gather([twice(1), twice(3)])
            yield Conclusion(text=f"{gathered} {(yield Gather([]))}", exit_status=0)

    monkeypatch.setitem(globals(), "Repeat", Repeat)
    monkeypatch.setitem(WORKFLOWS, "repeat", f"{__name__}:Repeat")
    report = stage.finish(submit(SPEC, workflow=WorkflowRequest(kind="repeat")))
    expected = [["1 succeeded", "2 succeeded"], ["3 succeeded", "4 succeeded"]]
    assert (report.conclusion.kind, report.conclusion.text) == ("repeat", f"{expected} []")
    assert "2 succeeded" in html_report(report, [])
