"""The scheduler on a real store, with the test playing the cluster and the clock."""

from ireefleet.executors.events import NodeJoined, NodesProbed, OrderReplied
from ireefleet.scheduler import passes
from ireefleet.scheduler.engine import SchedulerEngine
from ireefleet_jobs.base.faults import Failure, Fault
from ireefleet_jobs.devices.inventory import Device, Node
from ireefleet_jobs.protocol.building import Compiled, Imported
from ireefleet_jobs.protocol.running import DeviceChecked, Verified
from ireefleet_jobs.protocol.tasks import Reply
from ireefleet_jobs.tensors.signatures import Function

MAIN = (Function(name="main", inputs=(), outputs=()),)
IMPORTED = Imported(name="module.mlir", digest="sha256:1", functions=MAIN)
COMPILED = Compiled(digest="sha256:2", functions=MAIN)
VMVX = {"device": "vmvx"}


def node(name="n", toolchain="build-a", **more):
    device = Device(id=f"{name}/vmvx", kind="vmvx", name="", arch="vmvx", uri="", physical="cpu")
    software = {"iree 1": toolchain, "mlir": "x"}
    usual = {"slots": 4, "memory": 64 << 30, "devices": (device,), "software": software}
    return Node(name=name, **usual | more)


class Stage:
    def __init__(self, store):
        self.store, self.now = store, 0
        self.faulty = set()
        self.check_failures = {}
        """By device: what its checks end with, in place of an answer about it."""
        self.checks = []
        self.restart()

    def restart(self, *nodes):
        self.store.leases.release("test")
        self.engine = SchedulerEngine(self.store, self.store.leases.acquire("test"))
        self.events = [*map(NodeJoined, nodes or [node()]), NodesProbed()]

    def step(self, *events):
        self.now += 1
        events, self.events = [*self.events, *events], []
        self.last = self.engine.run_pass(events, self.now)
        while (checks := [e for e in self.last.orders if "check" in e[1].id]) or self.last.audits:
            events = [passes.carry_out(each, self.store.artifacts) for each in self.last.audits]
            events += [self._checked(order) for _, order in checks]
            after = self.engine.run_pass(events, self.now)
            self.last.audits = after.audits
            self.last.orders = [each for each in self.last.orders if each not in checks]
            self.last.orders += after.orders
            self.last.aborts += after.aborts
        return [order for _, order in self.last.orders]

    def _checked(self, order):
        self.checks.append((self.now, order))
        failure = self.check_failures.get(order.device_id)
        if order.device_id in self.faulty:
            failure = Failure.of(Fault.WRONG_OUTPUT, "matmul gave wrong values.")
        return OrderReplied(order.id, Reply(answer=DeviceChecked(failure=failure)), [])

    def wait(self, seconds):
        return [order for _ in range(seconds) for order in self.step()]

    def fail(self, order, code, message="It broke."):
        return self.answer(order, order.request.answer_type(failure=Failure.of(code, message)))

    def answer(self, order, answer):
        return self.step(OrderReplied(order.id, Reply(answer=answer), []))

    def work(self, orders, answer_for=lambda order: None):
        """Answer them all at once: as `answer_for` says, and else with success."""
        usual = {"import": IMPORTED, "compile": COMPILED, "verify": Verified(compared=True)}
        replies = []
        for order in orders:
            request = order.request
            answer = answer_for(order) or usual.get(request.step) or request.answer_type()
            replies.append(OrderReplied(order.id, Reply(answer=answer), []))
        return self.step(*replies)

    def finish(self, job, answer_for=lambda order: None, orders=()):
        for _ in range(2000):
            orders = self.work(orders, answer_for)
            if self.store.views.state(job).is_finished:
                return self.store.views.report(job)
        raise AssertionError("the job never finished")

    def up_to_compile(self):
        (importing,) = self.step()
        (compiling,) = self.answer(importing, IMPORTED)
        return compiling
