"""The report that a bundle writes."""

from pathlib import Path

from rich.text import Text

from ireefleet.reports.listings import render_devices
from ireefleet.reports.printing import Rendered
from ireefleet.reports.terminal import render_report
from ireefleet_jobs.base.errors import RequestError
from ireefleet_jobs.base.text import decode_text
from ireefleet_jobs.devices.health import DeviceStatus
from ireefleet_jobs.devices.inventory import Node
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.report import AttemptLog, Report, Span


class BundleReport(Report):
    """A job's report, with what one would else ask its store for, which is gone by then."""

    nodes: list[Node] = []
    devices: list[DeviceStatus] = []
    timeline: list[Span] = []
    attempts: list[AttemptLog] = []
    """Those that did not end well."""

    def evidence(self) -> list[Evidence]:
        """Only the attempts, since the files are gone with the store."""
        by_task: dict[str, list[AttemptLog]] = {}
        for attempt in self.attempts:
            by_task.setdefault(attempt.task, []).append(attempt)
        return [
            Evidence(result=each.id, attempts=attempts)
            for each in self.results
            if (attempts := by_task.get(f"{each.program}/{each.case} on {each.column}"))
        ]

    def rendered(self) -> Rendered:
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
            f"{path} is not a whole report. Write one with `ireefleet show JOB --json FILE`."
        ) from None
