"""What failures have in common, once the details of each are taken out."""

import re

from ireefleet_jobs.base.text import shorten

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


def cause_of(message: str) -> str:
    """For a failure that states none: from the first sentence of its message."""
    return normalised(re.split(r"\. (?=[A-Z])", message.partition("\n")[0])[0])


def normalised(diagnostic: str) -> str:
    """Without its location, types, names of values and numbers."""
    text = diagnostic[:2000]
    for pattern, replacement in _DETAILS:
        text = pattern.sub(replacement, text)
    return shorten(text.strip().rstrip("."), 160)
