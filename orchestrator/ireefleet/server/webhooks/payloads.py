"""What a message says: its data for programs, or a few lines for Slack."""

import json
from datetime import UTC, datetime
from html import escape
from typing import Any

from ireefleet.store import Store
from ireefleet.store.outbox import Message
from ireefleet_jobs.base.errors import NotFoundError
from ireefleet_jobs.base.text import counted, printable, shorten
from ireefleet_jobs.changes.diffing import diff_reports
from ireefleet_jobs.results.changes import ADDED_FAILING, Change, ChangeKind
from ireefleet_jobs.results.report import JobSummary, Report
from ireefleet_jobs.results.webhooks import Event
from ireefleet_jobs.spec.labels import REMATCH_OF, show_labels

_MOST_CHANGES, _MOST_LINES = 20, 5
_Content = tuple[dict[str, Any], list[str]]


def body_of(message: Message, store: Store, public_url: str | None) -> str | None:
    """None if it has nothing to say."""
    if not (content := _content(message, store, public_url)):
        return None
    data, lines = content
    if message.webhook.format == "slack":
        # Slack reads links and mentions between < and >, and with `mrkdwn` off no other markup.
        texts = (escape(" ".join(printable(line).split()), quote=False) for line in lines)
        return json.dumps({"text": "\n".join(filter(None, texts)), "mrkdwn": False})
    timestamp = datetime.fromtimestamp(message.at, UTC).isoformat()
    return json.dumps({"type": message.event.value, "timestamp": timestamp, "data": data})


def _content(message: Message, store: Store, public_url: str | None) -> _Content | None:
    if message.event is Event.TEST:
        return {"webhook": message.subject}, [f"This is a test of the webhook {message.subject}."]
    if message.event is Event.QUARANTINE:
        url = public_url and f"{public_url}/devices"
        lines = [f"Device {message.subject} is quarantined.", message.detail, url or ""]
        return {"device": message.subject, "evidence": message.detail, "url": url}, lines
    try:
        job = store.views.summary(store.views.find(message.subject))
    except NotFoundError:
        return None
    if not job.finished_at or job.finished_at.timestamp() > message.at + 1e-3:
        return None  # It was retried, and its next end has messages of its own.
    url = public_url and f"{public_url}/jobs/{job.id}"
    data = {"job": job.model_dump(mode="json"), "url": url}
    if message.event is Event.JOB_FINISHED:
        tally = f"{counted(job.results, 'result')}, {job.unexpected:,} unexpected"
        return data, [f"Job {_named(job)} {job.state}: {tally}.", url or ""]
    baseline, failures = _new_failures(job, store)
    if not failures:
        return None
    listed = [change.model_dump(mode="json") for change in failures[:_MOST_CHANGES]]
    lines = [
        f"Job {_named(job)} has {counted(len(failures), 'new failure')}.",
        *(shorten(f"• {each.label}: {each.detail}", 300) for each in failures[:_MOST_LINES]),
        f"and {len(failures) - _MOST_LINES:,} more" * (len(failures) > _MOST_LINES),
        url or "",
    ]
    return data | {"baseline": baseline, "count": len(failures), "changes": listed}, lines


def _named(job: JobSummary) -> str:
    return f"{job.name} ({' '.join(filter(None, (job.id, show_labels(job.labels))))})"


def _new_failures(job: JobSummary, store: Store) -> tuple[str | None, list[Change]]:
    """Against the run before it. With none, each unexpected failure is new."""
    report = store.views.report(job.id)
    if report.conclusion or REMATCH_OF in job.labels:
        return None, []
    baseline = report.previous
    nothing = Report(job="", name="", state=report.state, steps={}, results=[])
    diff = diff_reports(store.views.report(baseline) if baseline else nothing, report)
    kinds = (ChangeKind.BROKE, ADDED_FAILING, ChangeKind.FAILING_WORSE)
    return baseline, [change for change in diff.changes if change.is_among(kinds)]
