"""What failures have in common, once the details of each are taken out."""

import re

from ireefleet_jobs.outcomes import Outcome
from ireefleet_jobs.text import shorten

_DETAILS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^.*?\berror: ", ""),  # The location.
        (r"(illegal|not supported|'): (%|\"\w+\.).*", r"\1"),  # The operation, printed whole.
        (r" that was explicitly marked illegal", ""),
        (r"!?[a-z][\w.]*<(?:[^<>]|<(?:[^<>]|<[^<>]*>)*>)*>", "T"),
        (r"'T'(, 'T')+|T(, T)+", "T"),
        (r"\b(\d+x|\?x)+[a-z]+\d\w*", "T"),
        (r"[%@][\w$.]+", "_"),
        (r"(?<![\w.])-?(0x[0-9a-f]+|\d[\d,]*(\.\d+)?(e[-+]?\d+)?)\b", "N"),
        (r"N(, N)+", "N"),
    )
]
_MISMATCHES = (
    ("elements differ", "wrong values"),
    ("outputs?, expected", "a wrong number of outputs"),
    ("", "a wrong shape or type"),
)


def cause_of(outcome: Outcome, message: str) -> str:
    """From the first sentence of a failure's message."""
    line = message.partition("\n")[0]
    if outcome is Outcome.MISMATCH:
        return next(cause for sign, cause in _MISMATCHES if re.search(sign, line))
    if outcome is Outcome.DISAGREED:
        return "the devices differ"
    return normalised(re.split(r"\. (?=[A-Z])", line)[0])


def normalised(diagnostic: str) -> str:
    """Without its location, types, names of values and numbers."""
    text = diagnostic[:2000]
    for pattern, replacement in _DETAILS:
        text = pattern.sub(replacement, text)
    return shorten(text.strip().rstrip("."), 160)
