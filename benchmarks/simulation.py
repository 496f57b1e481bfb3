"""The scheduler's own placement code on simulated fleets: how busy it keeps them, at what cost.

python benchmarks/simulation.py
"""

import heapq
import itertools
import random
import time
from types import SimpleNamespace

from ireefleet.scheduler.capacity import Capacity
from ireefleet.scheduler.lifecycle import Task, TaskClaim
from ireefleet.scheduler.placement import Backlog, place
from ireefleet_jobs.base.outcomes import Step
from ireefleet_jobs.devices.inventory import CodeTarget, Device, Needs, Node
from ireefleet_jobs.protocol.records import REQUEST_TYPES
from ireefleet_jobs.protocol.tasks import TaskSpec

GIB = 1 << 30
PASS = 0.03
"""Simulated seconds between passes, for which a slot that has come free stands idle."""
LIMITS = SimpleNamespace(memory=64 * GIB)
AVX512 = CodeTarget(kind="cpu", machine="x86_64", features=("avx512f",))
# Weight, step, needs, mean seconds, memory.
MIX = (
    (50, Step.COMPILE, Needs(), 8, GIB // 2),
    (1, Step.COMPILE, Needs(), 60, 12 * GIB),
    (10, Step.IMPORT, Needs(software=(("onnx", ""),)), 5, GIB),
    (15, Step.VERIFY, Needs(code=CodeTarget(kind="cpu", machine="x86_64")), 2, GIB // 4),
    (8, Step.VERIFY, Needs(code=AVX512), 2, GIB // 4),
    (4, Step.VERIFY, Needs(code=CodeTarget(kind="cpu", machine="aarch64")), 2, GIB // 4),
    (8, Step.VERIFY, Needs(code=CodeTarget(kind="cuda", arch="sm_80")), 2, GIB // 4),
    (1, Step.BENCHMARK, Needs(code=CodeTarget(kind="cuda", arch="sm_80"), alone="device"), 3, GIB),
    (0.1, Step.BENCHMARK, Needs(code=AVX512, alone="device"), 3, GIB),
)


def node(number, chance):
    machine = chance.choices(("x86_64", "aarch64"), (9, 1))[0]
    features = frozenset({"avx512f"} if machine == "x86_64" and chance.random() < 0.5 else ())
    plain = {"name": "", "uri": ""}
    cpu = {"kind": "cpu", "arch": machine, "facts": {"machine": machine}, "features": features}
    devices = [Device(id=f"{number}/cpu", physical="cpu", **cpu, **plain)]
    for index in range(chance.choices((0, 1, 4), (7, 2, 1))[0]):
        arch = chance.choice(("sm_75", "sm_80", "sm_90"))
        devices.append(
            Device(id=f"{number}/{index}", kind="cuda", arch=arch, physical=f"{index}", **plain)
        )
    slots, software = chance.choice((4, 8, 16, 32)), {"onnx": "1"} if chance.random() < 0.3 else {}
    return Node(
        name=str(number), slots=slots, memory=4 * slots * GIB, devices=devices, software=software
    )


def simulate(node_count, waiting, seconds=60):
    chance, ids = random.Random(1), itertools.count(1)
    backlog, capacity, running = Backlog(), Capacity(), []
    for number in range(node_count):
        capacity.join(node(number, chance))
    slots, means = sum(node_usage.slots for node_usage in capacity.usage_by_node.values()), {}

    def refill():
        for _ in range(waiting - backlog.counts.total()):
            _, step, needs, mean, memory = chance.choices(MIX, [kind[0] for kind in MIX])[0]
            claim = TaskClaim(f"job{(n := chance.randrange(200))}", f"user{n % 20}", 0)
            spec = TaskSpec(REQUEST_TYPES[step], needs, LIMITS, "", memory)
            backlog.add(task := Task(next(ids), "", spec, LIMITS, {claim.job_id: claim}))
            means[task.id] = mean

    busy, placed, cost = 0.0, 0, 0.0
    for now in (PASS * tick for tick in range(int(seconds / PASS))):
        refill()
        start = time.process_time()
        while running and running[0][0] <= now:
            capacity.give_back(heapq.heappop(running)[2])
        started = place(backlog, capacity)
        cost, placed = cost + time.process_time() - start, placed + len(started)
        for task, booking in started:
            end = now + chance.expovariate(1 / means.pop(task.id))
            heapq.heappush(running, (end, task.id, booking))
            busy += booking.slots * (min(end, seconds) - now)
    print(
        f"{node_count:,} nodes, {slots:,} slots, {waiting:,} waiting: {busy / slots / seconds:.1%} "
        f"busy; {placed / seconds:,.0f} tasks a second, at {1e6 * cost / placed:.0f} µs each",
        flush=True,
    )


if __name__ == "__main__":
    for node_count, waiting in ((100, 10_000), (1000, 100_000)):
        simulate(node_count, waiting)
