"""Where a command's output goes: the terminal, JSON files and folders of modules."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pydantic_core
from rich.console import Console
from rich.text import Text

from ireefleet.base.saving import STANDARD_OUTPUT, has_content, not_ours, writing
from ireefleet.base.terminal import fitted
from ireefleet.bundle.report import BundleReport, read_report
from ireefleet.cli import own_files
from ireefleet.cli.report_options import Destinations
from ireefleet.client.fleet import Fleet
from ireefleet.client.handle import JobHandle
from ireefleet.reports.files import products
from ireefleet.reports.formats import FORMATS
from ireefleet.reports.printing import Rendered, print_all
from ireefleet.reports.saved_reports import require_separate
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.base.errors import NotFoundError, RequestError
from ireefleet_jobs.base.text import counted, printable
from ireefleet_jobs.base.value import Digest
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.report import NO_SCHEDULER, Progress, Report, Span

_PLAIN_PROGRESS_EVERY = 10.0


def emit(
    renderables: Rendered,
    data: object,
    json_path: Path | None,
    *,
    is_aside: bool = False,
) -> None:
    """Print for people, and write `data` as JSON where that is asked for."""
    if json_path:
        own_files.save(json_path, "json", pydantic_core.to_json(data, indent=2) + b"\n")
    stream = sys.stderr if is_aside or json_path == STANDARD_OUTPUT else sys.stdout
    print_all(renderables, stream)


def emit_report(fleet: Fleet, report: Report, to: Destinations) -> None:
    write_reports(fleet, report, to)
    emit(render_report(report), report, to.json, is_aside=STANDARD_OUTPUT in to.files.values())
    if to.out:
        _write_products(fleet, report, to.out)


def _write_products(fleet: Fleet, report: Report, folder: Path) -> None:
    """Write none if any is in the way, so that the folder never mixes two jobs' files."""
    files = {folder / name: digest for name, digest in products(report).items()}
    for path, digest in files.items():
        if not _may_replace(fleet, path, digest):
            raise RequestError(
                f"{path} would be overwritten, and ireefleet did not write it as it is. "
                f"Move it, or choose another folder: ireefleet show {report.job} --out DIR"
            )
    for path, digest in files.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        _download(fleet, digest, path)


def write_artifact(fleet: Fleet, digest: Digest, path: Path) -> None:
    if not _may_replace(fleet, path, digest):
        raise not_ours(path, "artifact")
    _download(fleet, digest, path)


def _download(fleet: Fleet, digest: Digest, path: Path) -> None:
    """A file that has this content already stays whose it was, as a user's own source must."""
    if has_content(path) and own_files.digest_at(path) == digest:
        return
    fleet.download(digest, path)
    own_files.note_written(path, own_files.ARTIFACT, digest)


def _may_replace(fleet: Fleet, path: Path, digest: Digest) -> bool:
    """Whether nothing is lost: it is this artifact, as we wrote it, or a module of the fleet's."""
    if not has_content(path) or own_files.is_as_written(path, own_files.ARTIFACT):
        return True
    found = own_files.digest_at(path)
    with suppress(NotFoundError):
        return found == digest or bool(fleet.artifact(found))
    return False


def write_reports(fleet: Fleet, report: Report, to: Destinations) -> None:
    job = JobHandle(fleet, report.job)
    _write_files(report, job.timeline, job.evidence, to)


def _write_files(
    report: Report,
    timeline: Callable[[], Sequence[Span]],
    evidence: Callable[[], Sequence[Evidence]],
    to: Destinations,
) -> None:
    for format, path in to.files.items():
        own_files.save(path, format, FORMATS[format].write(report, timeline, evidence))


def emit_report_file(path: Path, to: Destinations, judge: Callable[[Report], Report]) -> Report:
    """One that a bundle or `--json` wrote."""
    if to.out:
        raise RequestError(f"{path} is only a report, and holds no modules. Drop --out.")
    report = judge(read_report(path))
    assert isinstance(report, BundleReport)
    prepare_outputs(to)
    _write_files(report, lambda: report.timeline, report.evidence, to)
    emit(report.rendered(), report, to.json, is_aside=STANDARD_OUTPUT in to.files.values())
    return report


def prepare_outputs(to: Destinations) -> None:
    """Find out before the work, not after it, that its results have nowhere to go."""
    files = to.files | ({"json": to.json} if to.json else {})
    for format, path in files.items():
        if path.is_dir():
            raise RequestError(f"{path} is a folder. Give --{format} a file's name.")
        own_files.require_replaceable(path, format)
    require_separate(files)
    for folder in filter(None, (*(path.parent for path in files.values()), to.out)):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)


def wait_showing_progress(job: JobHandle) -> Report:
    """On standard error: live in a terminal, and now and then as a plain line elsewhere."""
    shown: set[str] = set()

    def new_notes(progress: Progress) -> list[str]:
        notes = [note for note in progress.notes if note not in shown]
        shown.update(notes)
        return list(map(printable, notes))

    def say(progress: Progress) -> None:
        print(*new_notes(progress), _counts(progress), sep="\n", file=sys.stderr)

    if not sys.stderr.isatty():
        return job.wait(on_progress=say, progress_every=_PLAIN_PROGRESS_EVERY)
    from rich.live import Live
    from rich.spinner import Spinner

    spinner, console = Spinner("dots", "starting"), Console(stderr=True)

    def update(progress: Progress) -> None:
        for note in new_notes(progress):
            console.print(Text(fitted(note, console.width), "yellow"))
        running = "".join(f"\n  {printable(label)}" for label in progress.running)
        spinner.update(text=Text.assemble(_counts(progress), (running, "dim")))

    with Live(spinner, console=console, transient=True, refresh_per_second=8):
        return job.wait(on_progress=update)


def _counts(progress: Progress) -> str:
    counts = [f"{step} {done}/{total}" for step, (done, total) in progress.tasks.items()]
    if progress.unplanned:
        counts.append(f"{counted(progress.unplanned, 'case')} to come")
    # Nobody who is waiting needs to be told to wait: their own scheduler is on its way.
    waiting = "" if progress.waiting == NO_SCHEDULER else printable(progress.waiting)
    return "  ".join(filter(None, (*counts, waiting))) or "starting"
