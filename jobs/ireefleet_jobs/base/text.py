"""Text as editors save it, and as it may safely be shown to others."""

import json
import re
from collections.abc import Mapping

from ireefleet_jobs.base.errors import InputError

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""What would steer a terminal, or cannot be stored as text. Tabs and newlines are fine."""
_START = r"(?<![\w.~/<>-])"
_FOLDERS = r"""(?:/[^\s/'"`:;,()<>=&\\]++){0,32}?"""


def encoding_of(head: bytes) -> str:
    """The encoding of text that starts with these bytes."""
    return json.detect_encoding(head)


def decode_text(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with any kind of line end."""
    try:
        text = data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_unicode(text: str) -> bool:
    """Say whether the system could decode this path or argument."""
    return text.isascii() or not re.search(r"[\ud800-\udfff]", text)


def printable(text: str) -> str:
    """The text with its control characters spelled out."""
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def is_one_line(text: str) -> bool:
    """Unlike `str.isprintable`, this allows the spaces and joiners of other scripts."""
    return not CONTROL.search(text) and not re.search("[\t\n\u2028\u2029]", text)


def as_name(text: str) -> str:
    """A path or a file's name, made fit to name a job or a program."""
    return re.sub(r"[\t\n\u2028\u2029]", " ", printable(text))[-200:].strip() or "_"


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


_NODE = rf"{_START}{_FOLDERS}/(?:node|fleets/[\w-]+/node-[^\s/]+)"
_ANYWHERE = (
    (rf"{_NODE}/(?=(?:scratch|toolchains|blobs|driver-caches|known-good)\b)", "$NODE/"),
    (rf"{_START}{_FOLDERS}/(?:site|dist)-packages(?=/)", "$PACKAGES"),
    (rf"{_START}(?:/(?:home|Users)/[\w.@-]+|/root)(?![\w.-])", "~"),
)


def without_local_paths(text: str, names: Mapping[str, str] | None = None) -> str:
    """Shorten each path that starts in a node's folder, Python's packages or a user's home.

    `names` gives what to write for further folders. The usual ones are known by their form, so this
    also works on the text of another machine.
    """
    if "/" not in text:
        return text
    for folder, name in sorted((names or {}).items(), key=lambda pair: -len(pair[0])):
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", name, text)
    for pattern, name in _ANYWHERE:
        text = re.sub(pattern, name, text)
    return text
