"""A job's timeline in the Trace Event format, which Perfetto opens."""

import json
from collections.abc import Sequence

from ireefleet_jobs.results.report import Span


def trace_json(spans: Sequence[Span]) -> str:
    """Write a trace in which each node is a process, and each of its slots a thread."""
    origin = min((span.start for span in spans), default=0)
    pids = {node: pid for pid, node in enumerate(sorted({span.node for span in spans}), start=1)}
    lanes = {
        lane: tid for tid, lane in enumerate(sorted({(s.node, s.lane) for s in spans}), start=1)
    }
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": node}}
        for node, pid in pids.items()
    ]
    for (node, lane), tid in lanes.items():
        name = {"name": f"slot {lane + 1}"}
        events.append(
            {"ph": "M", "name": "thread_name", "pid": pids[node], "tid": tid, "args": name}
        )
    for span in spans:
        start, end = (round(1e6 * (time - origin)) for time in (span.start, span.end))
        events.append({
            "ph": "X",
            "name": f"{span.step} {span.task}",
            "cat": span.step,
            "pid": pids[span.node],
            "tid": lanes[span.node, span.lane],
            "ts": start,
            "dur": end - start,
            "args": {"outcome": span.outcome, "device": span.device_id},
        })  # fmt: skip
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"
