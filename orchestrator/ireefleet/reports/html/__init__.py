"""HTML: the templates that the server's pages and the mailable report share."""

import base64
import functools
import hashlib
import shlex
from collections.abc import Sequence
from datetime import datetime
from importlib import resources

import jinja2
from markupsafe import Markup

from ireefleet.reports import diff_wording, wording
from ireefleet.reports.html import links, plots
from ireefleet.reports.html.matrix import Matrix
from ireefleet_jobs.base.outcomes import FINE, is_failure
from ireefleet_jobs.base.text import counted, printable
from ireefleet_jobs.base.units import show_duration, show_size
from ireefleet_jobs.changes.history import CaseRun
from ireefleet_jobs.results.evidence import Evidence
from ireefleet_jobs.results.explanation_text import show_error, size_of
from ireefleet_jobs.results.report import Report, Result, Span
from ireefleet_jobs.spec.labels import label_words, show_labels
from ireefleet_jobs.timing.speeds import comparison_of

_MOST_DETAILS = 1000
# Both are written into every page: there is nothing more to fetch, and the policy names them.
_ASSETS = {
    name: (resources.files(__name__) / f"fleet.{name}").read_text("utf-8") for name in ("css", "js")
}
_HASHES = {
    n: base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    for n, text in _ASSETS.items()
}
POLICY = (
    f"style-src 'sha256-{_HASHES['css']}'; script-src 'sha256-{_HASHES['js']}'; "
    "default-src 'none'; img-src data:; connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def render(template: str, **values: object) -> str:
    """A page of a server."""
    return _environment(is_saved=False).get_template(f"{template}.html").render(values)


def html_report(report: Report, spans: Sequence[Span], evidence: Sequence[Evidence] = ()) -> str:
    """One file that needs nothing else."""
    notable = [
        r
        for r in report.results
        if r.outcome not in FINE or r.timing or r.warnings or not r.as_expected
    ]
    details = sorted(notable, key=wording.urgency)[:_MOST_DETAILS]
    return (
        _environment(is_saved=True)
        .get_template("report.html")
        .render(
            report=report,
            matrix=Matrix.of(report.results),
            timeline=plots.timeline(spans),
            details=details,
            left_out=len(notable) - len(details),
            detailed={result.id for result in details},
            evidence={each.result: each for each in evidence},
        )
    )


def _tone(result: Result | CaseRun) -> str:
    if not result.as_expected:
        return "bad"
    return (
        "known" if is_failure(result.outcome) else "good" if result.outcome == "passed" else "plain"
    )


def _as_text(value: object) -> object:
    return printable(value) if type(value) is str else "" if value is None else value


def _moment(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M} UTC"


def _unlinked(kind: str, name: str | None, text: str | None = None) -> str:
    return text or name or ""


@functools.cache
def _environment(*, is_saved: bool) -> jinja2.Environment:
    """A saved report has no server to link to."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "is_saved": is_saved,
        "link": _unlinked if is_saved else links.link,
        "words": wording,
        "diff_words": diff_wording,
        "query_of_labels": lambda labels: shlex.join(label_words(labels)),
        "comparison_of": comparison_of,
        "show_error": show_error,
        "size_of": size_of,
        "plots": plots,
        "policy": POLICY,
        **{name: Markup(text) for name, text in _ASSETS.items()},
    }
    environment.filters |= {
        "linked": str if is_saved else links.with_links,
        "tone": _tone,
        "counted": counted,
        "duration": show_duration,
        "ms": lambda ms: show_duration(ms / 1e3),
        "size": show_size,
        "moment": _moment,
        "labels": show_labels,
        "grouped": "{:,}".format,
        "across": lambda x: f"{100 * x / plots.WIDTH:.2f}%",
    }
    return environment
