"""The scheduler on a real store, with the test playing the cluster and the clock."""

from ireefleet.cluster.events import NodeJoined, Replied, Surveyed
from ireefleet.scheduler.engine import Engine
from ireefleet_jobs.devices import Device, Node
from ireefleet_jobs.signatures import Function
from ireefleet_jobs.tasks import Compiled, Imported, Reply

MAIN = (Function(name="main", inputs=(), outputs=()),)
IMPORTED = Imported(name="module.mlir", digest="sha256:1", functions=MAIN)
COMPILED = Compiled(digest="sha256:2", functions=MAIN)
VMVX = {"device": "vmvx"}


def node(name="n", toolchain="build-a"):
    device = Device(id=f"{name}/vmvx", kind="vmvx", name="", arch="vmvx", uri="", physical="cpu")
    software = {"iree 1": toolchain, "mlir": "x"}
    return Node(name=name, slots=4, memory=1, devices=(device,), software=software)


class Stage:
    def __init__(self, store):
        self.store, self.now = store, 0
        self.restart()

    def restart(self, *nodes):
        self.store.leases.release("test")
        self.engine = Engine(self.store, self.store.leases.acquire("test"))
        self.events = [*map(NodeJoined, nodes or [node()]), Surveyed()]

    def step(self, *events):
        self.now += 1
        events, self.events = [*self.events, *events], []
        self.last = self.engine.step(events, self.now)
        return [order for _, order in self.last.orders]

    def answer(self, order, answer):
        return self.step(Replied(order.id, Reply(answer=answer), []))

    def up_to_compile(self):
        (importing,) = self.step()
        (compiling,) = self.answer(importing, IMPORTED)
        return compiling
