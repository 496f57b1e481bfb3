"""A report as CSV: one row for each result."""

import csv
import io

from ireefleet.reports.modules import ModuleCosts
from ireefleet_jobs.base.text import printable
from ireefleet_jobs.results.report import Report

_OF_A_RESULT = (
    *("program", "case", "target", "variant", "outcome", "step", "as_expected", "trend", "cause"),
    *("message", "warnings", "arch", "toolchain", "node", "device_id", "artifact", "id"),
)
_OF_A_TIMING = ("median_ms", "ci_low_ms", "ci_high_ms", "reference_ms", "speedup")
_LAST = ("owner", "code", "is_flaky", "emulated", "build", "pinned_to")
_OF_A_MODULE = ("size", "peak_memory", "load_ms")
_OF_AN_ANSWER = ("answer", "expected_answer")
_OF_A_GENERATION = (
    *("tokens", "agreement", "first_difference", "first_token_ms", "tokens_per_second"),
    *("reference_first_token_ms", "reference_tokens_per_second"),
)


def csv_table(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    comparison = ("compared", "ratio", "is_unlike")
    further = (*_LAST, *_OF_A_MODULE, *_OF_AN_ANSWER, *_OF_A_GENERATION)
    writer.writerow((*_OF_A_RESULT, *_OF_A_TIMING, *comparison, *further))
    for result in report.results:
        timing = (getattr(result.timing, key, None) for key in _OF_A_TIMING)
        compared = (
            getattr(result.comparison, key, None) for key in ("verdict", "ratio", "is_unlike")
        )
        first, last = (
            [_cell(getattr(result, key)) for key in keys] for keys in (_OF_A_RESULT, _LAST)
        )
        answer = (_cell(getattr(result.answer, side, None)) for side in ("got", "expected"))
        generation = (getattr(result.generation, key, None) for key in _OF_A_GENERATION)
        costs = ModuleCosts.of([result])
        writer.writerow((*first, *timing, *compared, *last, *costs, *answer, *generation))
    return text.getvalue()


def _cell(value: str | list[str] | bool | None) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    text = printable("\n".join(value) if isinstance(value, list) else value or "")
    # A spreadsheet would take these for the start of a formula, quoted or not.
    return (
        f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] == "\t" else text
    )
