"""Text as editors save it, and as it may safely be shown."""

import codecs
import re

from ireefleet_jobs.base.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""What would steer a terminal, or cannot be stored as text. Tabs and newlines are fine."""


def encoding_of(head: bytes) -> str:
    """The encoding of text that starts with these bytes."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero half of each ASCII character.
    if len(head) >= 4 and head[0] and head[2] and not head[1] and not head[3]:
        return "utf-16-le"
    if len(head) >= 4 and head[1] and head[3] and not head[0] and not head[2]:
        return "utf-16-be"
    return "utf-8"


def decode_text(data: bytes) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with any kind of line end."""
    try:
        text = data.decode(encoding_of(data[:4]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_unicode(text: str) -> bool:
    """False for a path or an argument whose bytes the system could not decode."""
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
