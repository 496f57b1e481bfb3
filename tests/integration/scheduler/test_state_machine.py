"""Whatever happens in whatever order, every job ends with one right result for each case."""

import tempfile
from collections import Counter
from pathlib import Path

import pytest
import sqlalchemy as sa
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of

from ireefleet.base.settings import Settings
from ireefleet.executors.events import NodeJoined, NodeLeft, NodesProbed, OrderReplied
from ireefleet.scheduler.retries import MOST_LOSSES
from ireefleet.store import Store, schema
from ireefleet.store.database import SupersededError
from ireefleet.submission.packing import FilePacker
from ireefleet.submission.sources import PreparedSubmission
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.protocol.running import Verified
from ireefleet_jobs.protocol.tasks import Reply
from ireefleet_jobs.resolve.resolver import Resolver

pytestmark = pytest.mark.slow


RIGHT = {"import": IMPORTED, "compile": COMPILED, "verify": Verified(compared=True)}
TROUBLE = (Fault.KILLED, Fault.NODE_ERROR, Fault.NODE_UNSOUND)


def replying(order, answer):
    return OrderReplied(order.id, Reply(answer=answer), [])


def wrong_answer(order):
    return replying(order, order.request.answer_type(failure=Failure.of(Fault.DIAGNOSTIC, "Late.")))


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = Store.open(Settings(Path(self.folder.name)))
        self.stage = Stage(self.store)
        self.cases, self.live, self.stale = {}, [], []
        self.deposed = []
        """Engines whose terms are over, each with the orders that it had out."""
        self.cancelled, self.finished, self.passed = set(), {}, set()

    def step(self, *events):
        self.live += self.stage.step(*events)

    def abandon(self):
        self.stale, self.live = self.stale + self.live, []

    def rows(self, query):
        with self.store.database.reading() as connection:
            return connection.execute(sa.text(query) if isinstance(query, str) else query).all()

    def everything(self):
        return {name: self.rows(sa.select(table)) for name, table in schema.metadata.tables.items()}

    @initialize()
    def start_with_work(self):
        self.submit(1.0, cases=2, priority=0, cache=True)

    @rule(
        constant=st.sampled_from([1.0, 2.0]),
        cases=st.integers(1, 5),
        priority=st.integers(0, 1),
        cache=st.booleans(),
    )
    def submit(self, constant, cases, priority, cache):
        packer = FilePacker(Path(self.folder.name))
        spec = job_of(
            adds(constant),
            *[{"function": "main"}] * cases,
            target=VMVX,
            priority=priority,
            cache=cache,
        )
        job = Resolver(PreparedSubmission([spec], packer).submission, packer.open, "1", 0).job()
        self.cases[self.store.jobs.submit(job, [], f"user{constant}")] = cases
        self.step()

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0), is_repeated=st.booleans())
    def answer(self, pick, is_repeated):
        self.stale.append(order := self.live.pop(pick % len(self.live)))
        repeats = [wrong_answer(order)] if is_repeated else []
        self.step(replying(order, RIGHT[order.request.step]), *repeats)

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0), code=st.sampled_from(TROUBLE))
    def answer_with_the_nodes_trouble(self, pick, code):
        self.stale.append(order := self.live.pop(pick % len(self.live)))
        self.step(replying(order, order.request.answer_type(failure=Failure.of(code, "Trouble."))))

    @precondition(lambda self: self.stale)
    @rule(pick=st.integers(0))
    def answer_late_and_wrongly(self, pick):
        self.step(wrong_answer(self.stale[pick % len(self.stale)]))

    @rule(pick=st.integers(0), is_noticed=st.booleans())
    def cancel_or_retry(self, pick, is_noticed):
        job = list(self.cases)[pick % len(self.cases)]
        if self.store.views.state(job) in ("cancelled", "failed"):
            self.store.jobs.retry(job)
            self.cancelled.discard(job)
        elif not self.store.views.state(job).is_finished:
            self.store.jobs.cancel(job)
            self.cancelled.add(job)
        if is_noticed:
            self.step()

    @rule(is_orderly=st.booleans())
    def lose_the_node(self, is_orderly):
        self.abandon()
        self.step(NodeLeft("n", "gone", is_orderly), NodeJoined(node()), NodesProbed())

    @rule()
    def restart(self):
        self.deposed.append((self.stage.engine, list(self.live)))
        self.abandon()
        self.stage.restart()
        self.step()

    @precondition(lambda self: self.deposed)
    @rule(hears_its_node=st.booleans())
    def wake_a_deposed_scheduler(self, hears_its_node):
        engine, orders = self.deposed.pop()
        before = self.everything()
        with pytest.raises(SupersededError):
            engine.run_pass(list(map(wrong_answer, orders)) * hears_its_node, self.stage.now + 1)
        assert self.everything() == before

    @invariant()
    def the_node_is_not_overbooked_and_no_task_runs_twice_at_once(self):
        assert len(self.live) <= node().slots
        running = self.rows("SELECT task_id FROM attempts WHERE outcome IS NULL")
        assert len(running) == len(set(running)) <= len(self.live)

    @invariant()
    def a_task_finishes_once_and_its_answer_never_changes(self):
        done = self.rows("SELECT task_id FROM attempts WHERE outcome = 'done'")
        assert set(Counter(done).values()) <= {1}
        answers = dict(self.rows("SELECT id, answer FROM tasks WHERE state = 'done'"))
        assert self.finished.items() <= answers.items()
        assert not any("Late." in answer for answer in answers.values())
        self.finished = answers

    @invariant()
    def a_pass_is_never_taken_back_and_no_failure_is_cached(self):
        passed = set(self.rows("SELECT id, body FROM results WHERE outcome = 'passed'"))
        assert self.passed <= passed
        self.passed = passed
        assert not self.rows("SELECT id FROM tasks WHERE has_failed AND shared_key IS NOT NULL")

    def teardown(self):
        for _ in range(500):
            if self.live:
                self.answer(0, is_repeated=False)
            elif all(self.store.views.state(job).is_finished for job in self.cases):
                break
            else:
                self.step()
        for job, cases in self.cases.items():
            report = self.store.views.report(job)
            assert report.state.is_finished
            assert len({result.case for result in report.results}) == len(report.results) == cases
            for result in report.results:
                if result.outcome == "lost":
                    attempts = self.store.records.attempts_of_result(result.id)
                    assert sum(each.outcome == "lost" for each in attempts) >= MOST_LOSSES
                else:
                    assert result.outcome in ("passed", *["cancelled"] * (job in self.cancelled))
        self.store.close()
        self.folder.cleanup()


TestScheduling = Scheduling.TestCase
# Shrinking a failure would take minutes, and thirty steps are few enough to read.
TestScheduling.settings = settings(max_examples=25, stateful_step_count=30, phases=[Phase.generate])
