"""On real Ray nodes: how soon lost work is finished elsewhere, and what a 1 GB file costs.

unshare --map-root-user --net env PYTHONPATH=tests/helpers python benchmarks/cluster.py
"""

import json
import struct
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
from lab import FAULTS, Lab
from support import CASES, eventually, job_of, only

NODES = ("one", "two", "three")


def write_weights(path, size):
    """The three values that scaled.mlir reads, and ballast."""
    header = {
        "scale": {"dtype": "F32", "shape": [3], "data_offsets": [0, 12]},
        "ballast": {"dtype": "U8", "shape": [size], "data_offsets": [12, 12 + size]},
    }
    text = json.dumps(header, separators=(",", ":")).encode().ljust(248)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + struct.pack("<3f", 1, 2, 3))
        file.truncate(file.tell() + size)


def large_file(lab, fleet):
    (scheduler,) = lab.server.processes("ireefleet.scheduler")
    watched = {"server": psutil.Process(lab.server.process.pid), "scheduler": scheduler}
    before = {name: process.memory_info().rss for name, process in watched.items()}
    peak, done = dict(before), threading.Event()

    def watch():
        while not done.wait(0.02):
            for name, process in watched.items():
                peak[name] = max(peak[name], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        write_weights(weights := Path(folder, "weights.safetensors"), 1 << 30)
        cases = [{"inputs": "3xf32=2", "expect": "3xf32=2 4 6"}] * 4
        program, target = {"parameters": {"model": weights}}, {"spread": "each-device"}
        for _ in range(2):
            spec = job_of(CASES / "scaled.mlir", *cases, program=program, target=target)
            outcomes = Counter(result.outcome for result in fleet.submit(spec).wait(900).results)
    done.set()
    lines = lab.server.log.read_text().splitlines()
    entries = [json.loads(line) for line in lines if line.startswith("{")]
    sent = Counter(
        e["node"] for e in entries if e["message"] == "artifact sent" and e["size"] >> 30
    )
    print(f"1 GiB of weights, two jobs of {dict(outcomes)}; times sent: {dict(sent)}")
    print(
        *(f"the {name} grew by {(peak[name] - before[name]) / 1e6:.0f} MB" for name in peak),
        sep="\n",
    )


def lost_nodes(lab, fleet):
    spec = job_of(CASES / "count.mlir", {"inputs": "i64=1500000000"})
    for fault in FAULTS:
        job = fleet.submit(spec)
        running = eventually(lambda: [a for a in fleet.logs(job.id) if a.step == "verify"])  # noqa: B023
        start, mend = time.monotonic(), fault(lab.machines[victim := running[0].node])
        result, seconds = only(job.wait(120)), time.monotonic() - start
        own = fleet.logs(job.id)[-1].seconds
        print(
            f"{fault.__name__} {victim}: {result.outcome} on {result.node} after {seconds:.1f} s, "
            f"of which the task took {own:.1f} s"
        )
        mend()
        lab.await_healthy(victim)


def main():
    with closing(Lab()) as lab:
        lab.head()
        for name in NODES:
            lab.node(name, VK_ICD_FILENAMES="/none")
        fleet = lab.serve()
        lab.await_healthy(*NODES)
        lost_nodes(lab, fleet)
        large_file(lab, fleet)


if __name__ == "__main__":
    main()
