"""Logs: one JSON object a line, or plain lines in a terminal. `extra` gives further keys."""

import json
import logging
import sys
from datetime import UTC, datetime

from ireefleet.base.terminal import fitted, width_of
from ireefleet_jobs.base.text import printable

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "color_message", "_ray_timestamp_ns"}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        if not (width := width_of(sys.stderr)):
            return json.dumps(entry, default=str)
        details = (f"{key}={value}" for key, value in list(entry.items())[4:])
        line = f"{self.formatTime(record, '%H:%M:%S')} {entry['level']}: {entry['message']}"
        return fitted(printable(" ".join([line, *details])), width)


def configure_logs(*, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("ireefleet").setLevel(logging.INFO if verbose else logging.WARNING)
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A full disk must not turn each line into a traceback.
