"""Run real jobs on three Ray nodes and PostgreSQL while breaking things, and check every result.

make chaos FAULTS=1000

Faults strike only while a task is running, and take no notice of how often any task was struck.
The seed fixes their kinds and lengths, but not the moments that they meet. It exits with 1 if a
result is lost, doubled or changed against a quiet run, if a device stays out of service, or if the
same jobs give anything else afterwards on the same store.
"""

import argparse
import random
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
from chaos_faults import KINDS, OF_CHILDREN, OF_NODES
from lab import Lab
from services import Postgres
from support import CASES, adds

from ireefleet import JobSpec

NODES = ("one", "two", "three")
OPEN_JOBS = 2


def job_number(number):
    """Sources are new to the cache by a comment, which leaves their modules as they are.

    So each job compiles under the faults, and whatever those leave in the cache stays there.
    """

    def fresh(text):
        return f"{text}\n// {number}\n"

    def case_file(name, **keys):
        return {"name": name, "source": fresh((CASES / f"{name}.mlir").read_text()), **keys}

    def adding(n):
        right = {"name": "right", "inputs": "2xf32=1", "expect": f"2xf32={n + 1}"}
        wrong = {"name": "wrong", "inputs": "2xf32=1", "expect": "2xf32=-1"}
        return {"name": f"add{n}", "source": fresh(adds(f"{n}.0")), "case": [right, wrong]}

    programs = [
        *map(adding, range(3)),
        case_file("ledger"),
        case_file("undefined_value"),
        case_file("parallel_fill"),
        case_file("lookup", case={"inputs": ["4xf32=1", "2xi64=0 40000000000000"]}),
        case_file("spin", case={"inputs": "i32=0"}, limits={"run_timeout": 2}),
    ]
    return JobSpec(name=f"chaos {number}", program=programs)


def cause_of(result):
    """Not a compiler's crash: by itself, the stock compiler dies at either of two places."""
    return None if (result.outcome, result.step) == ("crash", "compile") else result.cause


def verdicts(report):
    return [
        ((r.program, r.case), (r.outcome, r.step, r.owner, cause_of(r), r.artifact, r.is_flaky))
        for r in report.results
    ]


class Storm:
    """Several faults may be in force at once, though only one of them on each machine."""

    def __init__(self, lab, postgres, chance):
        self.lab, self.postgres, self.chance = lab, postgres, chance
        self.fleet, self.jobs, self.struck = lab.server.fleet(), [], Counter()
        self._mending = {}

    def blow(self, count):
        # Every kind once, and from then on by weight.
        weights = [kind.weight for kind in KINDS.values()]
        names = [*KINDS, *self.chance.choices(list(KINDS), weights, k=count)][:count]
        lengths = [self.chance.uniform(*KINDS[name].seconds) for name in names]
        for name, seconds in zip(names, lengths, strict=True):
            while not self._strike(name, seconds):
                pass
            self.struck[name] += 1
            if self.struck.total() % 50 == 0:
                print(f"{self.struck.total()} faults, {len(self.jobs)} jobs", file=sys.stderr)
        for timer in self._mending.values():
            timer.join()

    def _strike(self, name, seconds):
        time.sleep(self.chance.uniform(0.05, 0.5))
        if not (busy := self._busy_nodes()):
            return False
        kind, machine = KINDS[name], self.lab.machines[self.chance.choice(busy)]
        with suppress(psutil.Error):
            if name in OF_CHILDREN:
                return kind.strike([self.lab.machines[each] for each in NODES], self.chance)
            if name not in OF_NODES:
                if mend := kind.strike(self.lab, self.postgres):
                    time.sleep(seconds)
                    mend()
                return mend
            if mend := kind.strike(machine):
                self._mending[machine.name] = timer = threading.Timer(seconds, mend)
                timer.start()
            return mend
        return False

    def _busy_nodes(self):
        """Those at work and under no lasting fault. It also keeps some jobs open."""
        if sum(not job.state.is_finished for job in self.fleet.jobs(20)) < OPEN_JOBS:
            self.jobs.append(self.fleet.submit(job_number(len(self.jobs) + 1)))
        if not any(job.state == "running" and not job.waiting for job in self.fleet.jobs(20)):
            return []
        up = {each.node for each in self.fleet.devices() if each.is_up}
        faulty = {name for name, timer in self._mending.items() if timer.is_alive()}
        return sorted(up - faulty)


def differences(expected, reports):
    lost, doubled, changed = 0, 0, []
    for report in reports:
        found = verdicts(report)
        lost += len(expected.keys() - dict(found).keys())
        doubled += len(found) - len(dict(found))
        for result, (case, got) in zip(report.results, found, strict=True):
            if got != expected.get(case):
                changed.append(f"{report.name}, {result.label}: {got}\n  {result.message}")
    return lost, doubled, changed


def out_of_service(fleet, seconds):
    """What is not healthy once the fleet has had that long to mend by itself."""
    deadline = time.monotonic() + seconds
    while True:
        unwell = [each for each in fleet.devices() if each.health != "healthy"]
        if not unwell or time.monotonic() > deadline:
            return [f"{each.id} is {each.health}. {each.evidence}" for each in unwell]
        time.sleep(1)


def run(lab, postgres, options):
    lab.head()
    for name in NODES:
        lab.node(name, slots=2, disk="256m", VK_ICD_FILENAMES="/none")
    fleet = lab.serve("--db", postgres.new_database())
    lab.await_healthy(*NODES)
    expected = dict(verdicts(fleet.submit(job_number(0)).wait(600)))

    start, storm = time.monotonic(), Storm(lab, postgres, random.Random(options.seed))
    storm.blow(options.faults)
    print(
        f"{storm.struck.total()} faults in {time.monotonic() - start:.0f} s: {dict(storm.struck)}"
    )
    reports = [job.wait(900) for job in storm.jobs]
    attempts = [each for job in storm.jobs for each in fleet.logs(job.id)]
    print(f"{len(reports)} jobs, {sum(len(each.results) for each in reports)} results")
    print(f"Attempts: {dict(Counter(each.code or each.outcome for each in attempts))}")
    print(f"The most attempts of one task: {max(each.number for each in attempts)}")
    lost, doubled, changed = differences(expected, reports)
    doubled += len(fleet.jobs(10_000)) - len(reports) - 1
    print(
        f"Under the faults: {lost} lost, {doubled} doubled, {len(changed)} changed",
        *changed,
        sep="\n",
    )

    unwell = out_of_service(fleet, 180)
    print(f"Devices out of service afterwards: {len(unwell)}", *unwell, sep="\n")
    repeats = [fleet.submit(job_number(number + 1)) for number in range(len(reports))]
    again = [job.wait(1800) for job in repeats]
    after = differences(expected, again)
    cached = sum(report.steps["compile"].cached for report in again)
    print(f"The same jobs again, with {cached} compiles from the cache:", end=" ")
    print(f"{after[0]} lost, {after[1]} doubled, {len(after[2])} changed", *after[2], sep="\n")
    return bool(lost or doubled or changed or unwell or any(after))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with closing(Lab()) as lab, closing(Postgres()) as postgres:
        return run(lab, postgres, options)


if __name__ == "__main__":
    sys.exit(main())
