"""Where a command's output goes: the terminal, JSON files and folders of modules."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pydantic_core
from rich.console import Console, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from ireefleet.fleet import Fleet
from ireefleet.reports.files import products
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.errors import RequestError
from ireefleet_jobs.report import Progress, Report
from ireefleet_jobs.text import printable

_PLAIN_PROGRESS_EVERY = 10.0


def emit(renderables: Iterable[RenderableType], data: object, json_path: Path | None) -> None:
    """Print for people, and write `data` as JSON where that is asked for."""
    to_stdout = str(json_path) == "-"
    if json_path:
        text = pydantic_core.to_json(data, indent=2) + b"\n"
        with writing(json_path):
            sys.stdout.buffer.write(text) if to_stdout else json_path.write_bytes(text)
    stream = sys.stderr if to_stdout else sys.stdout
    console = Console(file=stream, highlight=False, width=None if stream.isatty() else 10_000)
    with console.capture() as captured:
        for renderable in renderables:
            console.print(renderable, soft_wrap=isinstance(renderable, Text))
    stream.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def emit_report(fleet: Fleet, report: Report, json_path: Path | None, out: Path | None) -> None:
    emit(render_report(report), report, json_path)
    for name, digest in products(report).items() if out else ():
        assert out
        with writing(out / name):
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            fleet.download(digest, out / name)


def prepare_outputs(json_path: Path | None, out: Path | None = None) -> None:
    """Find out before the work, not after it, that its results have nowhere to go."""
    if json_path and json_path.is_dir():
        raise RequestError(f"{json_path} is a folder. Give --json a file's name.")
    for folder in filter(None, (json_path and json_path.parent, out)):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    """On standard error: live in a terminal, and now and then as a plain line elsewhere."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _PLAIN_PROGRESS_EVERY

        def print_line(progress: Progress) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _PLAIN_PROGRESS_EVERY
                print(_counts(progress), file=sys.stderr)

        yield print_line
        return

    spinner = Spinner("dots", "starting")

    def update(progress: Progress) -> None:
        running = "".join(f"\n  {printable(label)}" for label in progress.running)
        spinner.update(text=Text.assemble(_counts(progress), (running, "dim")))

    with Live(spinner, console=Console(stderr=True), transient=True, refresh_per_second=8):
        yield update


def _counts(progress: Progress) -> str:
    counts = [f"{step} {done}/{total}" for step, (done, total) in progress.tasks.items()]
    # Nobody who is waiting needs to be told to wait: their own scheduler is on its way.
    waiting = "" if "ireefleet wait" in progress.waiting else printable(progress.waiting)
    return "  ".join(filter(None, (*counts, waiting))) or "starting"
