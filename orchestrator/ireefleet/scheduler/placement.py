"""Which waiting task goes to which free slot. No Ray, no SQL, no clock."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

from ireefleet.scheduler.backlog import Backlog
from ireefleet.scheduler.capacity import Capacity, NodeUsage, SlotBooking
from ireefleet.scheduler.lifecycle import Task

_CHOICES = 8
"""Nodes. The best of a few is nearly as good as the best of all, whatever the fleet's size."""


def place(
    backlog: Backlog, capacity: Capacity, must_pause: Callable[[Task], bool] = lambda _: False
) -> list[tuple[Task, SlotBooking]]:
    """Take tasks from the backlog, in its order, for as long as they fit.

    A task that needs more than is free (a node or a device alone, or much memory) reserves a node
    when its turn comes. That node takes nothing later in the order, or a stream of small tasks
    would keep the large one waiting for ever.

    `must_pause` is told of each task that is placed, and says whether to place no more for now.
    """
    placed: list[tuple[Task, SlotBooking]] = []
    reserved: set[str] = set()
    heads = [(backlog.order(task), task) for task in backlog.heads()] if capacity.open else []
    heapq.heapify(heads)
    while heads and capacity.open:
        order, task = heapq.heappop(heads)
        if (now := backlog.order(task)) != order:  # Its submitter has had a turn meanwhile.
            heapq.heappush(heads, (now, task))
            continue
        choices = list(islice(_choices(task, capacity, reserved), _CHOICES))
        if not choices:
            continue
        node_usage, booking = min(choices, key=lambda choice: _burden(*choice))
        if not node_usage.holds(booking):
            if booking.is_exclusive and booking.slots < node_usage.slots:
                reserved.add(f"{node_usage.node.name}/{booking.physical}")
            elif not node_usage.usage[booking.physical].is_exclusive:
                reserved.add(node_usage.node.name)
            continue
        capacity.book(booking)
        backlog.serve(task)
        placed.append((task, booking))
        if must_pause(task):
            break
        if following := backlog.head(task.needs):
            heapq.heappush(heads, (backlog.order(following), following))
    return placed


def _choices(
    task: Task, capacity: Capacity, reserved: set[str]
) -> Iterator[tuple[NodeUsage, SlotBooking]]:
    """The best site of each node, from the one that has waited longest for work."""
    fit = capacity.fit(task.needs)
    memory = min(task.memory, fit.most_memory)  # It is a guess, so the largest node may try.
    share = 1 if task.needs.alone else capacity.durations.share(task.spec.request.step, task.needs)
    for name, node_usage in capacity.open.items() if fit.sites else ():
        if name not in fit.sites or name in reserved or node_usage.memory < memory:
            continue
        bookings = []
        for site in fit.sites[name]:
            device, alone = site.device, task.needs.alone
            if device and (device.id in capacity.unproven or device.id in node_usage.taken_devices):
                continue
            takes_node = alone == "node" or (alone and not (device and device.card))
            slots = node_usage.slots if takes_node else share
            on_device = int(task.spec.device_memory * share)
            booking = SlotBooking(site, slots, int(memory * share), bool(alone), on_device)
            # A task that waits only for a full GPU reserves nothing: that GPU may hang.
            if f"{name}/{booking.physical}" not in reserved and (
                alone or node_usage.gpu_holds(booking)
            ):
                bookings.append(booking)
        if bookings:
            yield node_usage, min(bookings, key=partial(_burden, node_usage))


def _burden(node_usage: NodeUsage, booking: SlotBooking) -> tuple[float, ...]:
    """What fits, on the least busy GPU and node, and then on the GPU that has been idle longest."""
    usage, is_gpu = node_usage.usage[booking.physical], booking.physical != "cpu"
    return (
        not node_usage.holds(booking),
        usage.tasks * is_gpu,
        node_usage.used / node_usage.slots,
        usage.last_turn * is_gpu,
    )
