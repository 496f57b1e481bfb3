"""The program of a bundle that carries a job: the fleet's own scheduler, store and worker, in one
process. All that needs a compiler or a framework is already in the store's cache."""

import argparse
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ireefleet.base.saving import STANDARD_OUTPUT, has_content, not_ours, write, writing
from ireefleet.base.settings import Settings
from ireefleet.base.terminal import say
from ireefleet.bundle.contents import HOME, KNOWN_GOOD, MANIFEST, Manifest, skipping
from ireefleet.executors.executor import ExecutorSettings
from ireefleet.executors.local import InProcessExecutor
from ireefleet.reports.formats import FORMATS
from ireefleet.reports.printing import print_all
from ireefleet.reports.saved import SavedReport, begins_as_report, require_separate
from ireefleet.scheduler.leader import Leader
from ireefleet.store import Store
from ireefleet_jobs.base.confinement import ConfinementMode
from ireefleet_jobs.base.errors import FleetError, RequestError, SchedulerError, at
from ireefleet_jobs.base.units import parse_duration
from ireefleet_jobs.resolve.job import Job
from ireefleet_workers.base.software import RUNTIME
from ireefleet_workers.machine.probe import PrebuiltSoftware
from ireefleet_workers.node.order_queue import AgentCalls
from ireefleet_workers.node.settings import AgentSettings
from ireefleet_workers.node.worker import Worker

_PROGRESS_EVERY = 10.0


def main(folder: Path, program: str, arguments: Sequence[str]) -> int:
    options = _parser(program).parse_args(arguments)
    with at("--time-limit"):
        seconds = parse_duration(options.time_limit) if options.time_limit else math.inf
    deadline = time.monotonic() + seconds
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())  # The launcher passes on any as this.
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    job = _only_on(manifest.job, options.target)
    reports = {"json": options.json, "html": options.html}
    _prepare_reports({format: path for format, path in reports.items() if path}, Path(program))

    prebuilt = PrebuiltSoftware(
        software=manifest.software,
        known_good={path.name: path for path in (folder / KNOWN_GOOD).iterdir()},
        cpu_features=manifest.cpu_features,
        cpu_info=folder / "site" / RUNTIME / "iree-cpuinfo",
    )
    worker = Worker(Settings(folder / HOME).node_folder, prebuilt=prebuilt)
    with closing(worker.pool):
        report = _run(job, worker, Settings(folder / HOME), stopping, deadline)

    write(options.json, report.model_dump_json(indent=2).encode())
    if options.html:
        write(options.html, FORMATS["html"].write(report, lambda: report.timeline, report.evidence))
    print_all(
        report.rendered(),
        sys.stderr if STANDARD_OUTPUT in (options.json, options.html) else sys.stdout,
    )
    if options.json != STANDARD_OUTPUT:
        say(f"The report is in {options.json}.", sys.stderr)
    return report.exit_status


def _prepare_reports(paths: dict[str, Path], bundle: Path) -> None:
    """Find out now, and not after the machine's minutes are spent, that one cannot be written."""
    require_separate(paths)
    for format, path in paths.items():
        if path == STANDARD_OUTPUT:
            continue
        if path.resolve() == bundle.resolve():
            raise RequestError(f"{path} is the bundle itself. Give the report another name.")
        if has_content(path) and not begins_as_report(path, format):
            raise not_ours(path, f"{format} file")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()


def _parser(program: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=Path(program).name, description="Run this bundle's job on this machine's devices."
    )
    add = parser.add_argument
    add("--json", type=Path, default=Path("report.json"), metavar="FILE", help="[report.json]")
    add("--html", type=Path, metavar="FILE", help="Also write a page.")
    add("--target", action="append", metavar="NAME", help="Only this target or kind. Repeatable.")
    add("--time-limit", metavar="DURATION", help="Then cancel the rest, and write the report.")
    return parser


def _only_on(job: Job, wanted: Sequence[str] | None) -> Job:
    names = {target.name for target in job.targets}
    chosen = set[str]()
    for text in wanted or names:
        fitting = {t.name for t in job.targets if text.replace(":", "-") in (t.name, t.device)}
        if not fitting and text not in names:
            raise RequestError(f"It has no target {text!r}. It has {', '.join(sorted(names))}.")
        chosen |= {text} if text in names else fitting
    return skipping(job, {(p.name, name) for p in job.programs for name in names - chosen})


def _run(
    job: Job, worker: Worker, settings: Settings, stopping: threading.Event, deadline: float
) -> SavedReport:
    store = Store.open(settings)
    leaving = threading.Event()
    job_id = store.jobs.submit(job, (), "bundle")
    term = store.leases.acquire("bundle")
    assert term
    agent = AgentSettings(str(settings.node_folder), ConfinementMode.OFF, ())
    leader = Leader(
        store,
        term,
        InProcessExecutor(AgentCalls(worker)),
        ExecutorSettings(agent, settings.home),
        home=settings.home,
        leaving=leaving,
        for_server=False,
    )
    scheduler = threading.Thread(target=leader.run, daemon=True)
    scheduler.start()
    next_progress, last_wait = time.monotonic() + _PROGRESS_EVERY, ""
    while not store.views.state(job_id).is_finished:
        if stopping.wait(0.1) or time.monotonic() > deadline:
            last_wait = store.views.progress(job_id).waiting
            store.jobs.cancel(job_id)
        elif not scheduler.is_alive():
            raise SchedulerError("The scheduler has failed. Please report the lines above.")
        elif time.monotonic() > next_progress:
            next_progress += _PROGRESS_EVERY
            progress = store.views.progress(job_id)
            done, total = progress.tasks.get("verify", (0, 0))
            waiting = progress.waiting or store.leases.state().pause
            say(f"verify {done}/{total}  {waiting}", sys.stderr)
    report = SavedReport(
        **dict(store.views.report(job_id).replace(waiting=last_wait)),
        nodes=[worker.node],
        devices=store.devices.statuses([worker.node]),
        timeline=store.records.timeline(job_id),
        attempts=[each for each in store.records.attempts_of_job(job_id) if each.outcome != "done"],
    )
    leaving.set()
    scheduler.join(5)
    return report


if __name__ == "__main__":
    try:
        status = main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
    except FleetError as error:
        say(f"error: {error}", sys.stderr)
        status = 2 if isinstance(error, RequestError) else 3
    except Exception:  # Python would exit with 1, which is a verdict on the job.
        traceback.print_exc()
        say("error: ireefleet itself failed. Please report the lines above.", sys.stderr)
        status = 3
    sys.stdout.flush()
    os._exit(status)  # A thread may still wait for a GPU that hangs.
