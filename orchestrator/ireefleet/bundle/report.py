"""The report that a bundle writes."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType
from rich.text import Text

from ireefleet.reports.listings import render_devices
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.text import decode_text
from ireefleet_jobs.devices.health import DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.results.report import AttemptLog, Report, Span


class BundleReport(Report):
    """A job's report, with what one would else ask its store for, which is gone by then."""

    nodes: list[Node] = []
    devices: list[DeviceStatus] = []
    timeline: list[Span] = []
    attempts: list[AttemptLog] = []
    """Those that did not end well."""

    def rendered(self) -> Iterator[RenderableType]:
        if self.devices:
            yield from render_devices(self.devices, self.nodes, has_a_store=False)
            yield Text()
        yield from render_report(self, has_a_store=False)


def read_report(path: Path) -> BundleReport:
    """One that a bundle or `--json` wrote."""
    try:
        return BundleReport.model_validate_json(decode_text(path.read_bytes()))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError:
        raise RequestError(
            f"{path} is not a whole report. Give one as a bundle or `run --json` wrote it."
        ) from None
