"""Whatever happens in whatever order, every job ends with one right result for each case."""

import tempfile
from pathlib import Path

import sqlalchemy as sa
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from stage import COMPILED, IMPORTED, VMVX, Stage, node
from support import adds, job_of

from ireefleet.cluster.events import NodeJoined, NodeLeft, Replied, Surveyed
from ireefleet.packing import Packer
from ireefleet.settings import Settings
from ireefleet.sources import Preparation
from ireefleet.store import Store
from ireefleet_jobs.answers import Verified
from ireefleet_jobs.orders import Reply
from ireefleet_jobs.outcomes import Failure, Outcome
from ireefleet_jobs.resolve import Resolver

RIGHT = {"import": IMPORTED, "compile": COMPILED, "verify": Verified(compared=True)}


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.store = Store.open(Settings(Path(self.folder.name)))
        self.stage = Stage(self.store)
        self.cases, self.live, self.stale = {}, [], []

    def step(self, *events):
        self.live += self.stage.step(*events)

    def reply(self, order, answer):
        self.step(Replied(order.id, Reply(answer=answer), []))

    def abandon(self):
        self.stale, self.live = self.stale + self.live, []

    @rule(
        constant=st.sampled_from([1.0, 2.0]),
        cases=st.integers(1, 5),
        priority=st.integers(0, 1),
        cache=st.booleans(),
    )
    def submit(self, constant, cases, priority, cache):
        packer = Packer(Path(self.folder.name))
        spec = job_of(
            adds(constant),
            *[{"function": "main"}] * cases,
            target=VMVX,
            priority=priority,
            cache=cache,
        )
        job = Resolver(Preparation([spec], packer).submission, packer.open, "1", 0).job()
        self.cases[self.store.jobs.submit(job, [], f"user{constant}")] = cases
        self.step()

    @precondition(lambda self: self.live)
    @rule(pick=st.integers(0), is_killed=st.booleans())
    def answer(self, pick, is_killed):
        self.stale.append(order := self.live.pop(pick % len(self.live)))
        killed = Failure(outcome=Outcome.LOST, message="", from_outside=True)
        self.reply(
            order,
            order.request.answer_type(failure=killed) if is_killed else RIGHT[order.request.step],
        )

    @precondition(lambda self: self.stale)
    @rule(pick=st.integers(0))
    def answer_late_and_wrongly(self, pick):
        order = self.stale[pick % len(self.stale)]
        self.reply(
            order, order.request.answer_type(failure=Failure(outcome=Outcome.ERROR, message=""))
        )

    @precondition(lambda self: self.cases)
    @rule(pick=st.integers(0), is_noticed=st.booleans())
    def cancel_or_retry(self, pick, is_noticed):
        job = list(self.cases)[pick % len(self.cases)]
        is_retriable = self.store.views.state(job) in ("cancelled", "failed")
        (self.store.jobs.retry if is_retriable else self.store.jobs.cancel)(job)
        if is_noticed:
            self.step()

    @rule()
    def lose_the_node(self):
        self.abandon()
        self.step(NodeLeft("n", "gone"), NodeJoined(node()), Surveyed())

    @rule()
    def restart(self):
        self.abandon()
        self.stage.restart()
        self.step()

    @invariant()
    def the_node_is_not_overbooked_and_no_task_runs_twice_at_once(self):
        assert len(self.live) <= node().slots
        with self.store.database.reading() as connection:
            running = connection.scalars(
                sa.text("SELECT task_id FROM attempts WHERE outcome IS NULL")
            ).all()
        assert len(running) == len(set(running)) <= len(self.live)

    def teardown(self):
        self.step()
        while self.live:
            self.answer(0, is_killed=False)
        for job, cases in self.cases.items():
            report = self.store.views.report(job)
            assert report.state.is_finished
            assert len({result.case for result in report.results}) == len(report.results) == cases
            assert {result.outcome for result in report.results} <= {"passed", "cancelled", "lost"}
        self.store.close()
        self.folder.cleanup()


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(max_examples=25, stateful_step_count=30)
