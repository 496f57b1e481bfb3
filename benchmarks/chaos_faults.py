"""The faults of the chaos run. Each gives what mends it, or None if it found no victim."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import lab
import psutil
from services import kill


def nothing():
    """Mends a fault that the fleet recovers from by itself."""


def kill_a_child(text, patience):
    """One of those processes on any machine, as soon as there is one."""

    def strike(machines, chance):
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            victims = [each for machine in machines for each in children_of(machine, text)]
            with suppress(psutil.Error):
                if victims and (victim := chance.choice(victims)).status() != psutil.STATUS_ZOMBIE:
                    chance.choice([victim.kill, victim.terminate])()
                    return nothing
            time.sleep(0.004)
        return None

    return strike


def children_of(machine, text):
    """Through the kernel's own lists, which is quick enough to catch a linker."""
    found, pids = [], [machine.pid]
    for pid in pids:
        with suppress(OSError, psutil.Error):
            program = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
            if text in program[0] or text in program[1:]:
                found.append(psutil.Process(pid))
            if "raylet" in program[0] or "ray::" in program[0]:  # Any thread may start a child.
                tasks = Path(f"/proc/{pid}/task").iterdir()
            else:
                tasks = [Path(f"/proc/{pid}/task/{pid}")]
            for task in tasks:
                with suppress(OSError):
                    pids += map(int, (task / "children").read_text().split())
    return found


def kill_the_agent(machine):
    kill(*(agents := machine.processes("ray::Agent")))
    return nothing if agents else None


@dataclass(frozen=True)
class Kind:
    weight: float
    strike: object
    seconds: tuple[float, float] = (0, 0)
    """How long it lasts. The longer freezes and partitions make Ray give the node up."""


OF_CHILDREN = {
    "compiler killed": Kind(20, kill_a_child("iree-compile", 3)),
    "linker killed": Kind(12, kill_a_child("iree-lld", 3)),
    "runner or importer killed": Kind(
        20, kill_a_child("ireefleet_workers.children.fork_server", 1)
    ),
}
OF_NODES = {
    "disk full": Kind(8, lab.fill_the_disk, (0.2, 3)),
    "disk read-only": Kind(8, lab.make_the_disk_read_only, (0.2, 3)),
    "TMPDIR missing": Kind(8, lab.remove_tmpdir, (0.2, 3)),
    "agent killed": Kind(6, kill_the_agent),
    "node frozen": Kind(5, lab.freeze, (0.5, 14)),
    "node cut off": Kind(5, lab.cut_off, (0.5, 14)),
    "node stopped": Kind(3, lab.stop),
    "node killed": Kind(3, lab.crash),
}


def kill_the_scheduler(the_lab, _):
    kill(*(schedulers := the_lab.server.processes("ireefleet.scheduler")))
    return nothing if schedulers else None


def kill_the_server(the_lab, _):
    the_lab.server.crash()
    return the_lab.server.start


def kill_the_head(the_lab, _):
    kill(*(heads := the_lab.machines["head"].processes("gcs/gcs_server")))
    return nothing if heads else None


def crash_the_database(_, postgres):
    postgres.crash()
    return postgres.start


OF_THE_FLEET = {
    "database crashed": Kind(1, crash_the_database, (0, 2)),
    "scheduler killed": Kind(0.4, kill_the_scheduler),
    "server killed": Kind(0.4, kill_the_server, (0, 1)),
    "head killed": Kind(0.2, kill_the_head),
}
KINDS = OF_CHILDREN | OF_NODES | OF_THE_FLEET
