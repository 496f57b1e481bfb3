"""Change one list of texts in a JSON5 file, and leave its comments and layout as they are."""

import json
import re
from collections.abc import Collection

from ireefleet.submission.suites.config import parse_json5

_TOKEN = re.compile(
    r"""//[^\n]*|/\*.*?\*/|(?P<code>"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[\w$.+-]+|\S)""", re.DOTALL
)


def edit_list(text: str, key: str, remove: Collection[str], add: Collection[str]) -> str:
    """A new entry goes before the first that sorts after it, which keeps a sorted list sorted."""
    for entry in remove:
        while found := next((t for t in _entries(text, key)[1:-1] if _value(t) == entry), None):
            text = _without(text, key, found)
    for entry in sorted(add):
        text = _with(_with_list(text, key), key, entry)
    return text


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(text) if token["code"]]


def _value(token: re.Match[str]) -> str | None:
    return str(parse_json5(f"{{v:{token[0]}}}")["v"]) if token[0][0] in "\"'" else None


def _entries(text: str, key: str) -> list[re.Match[str]]:
    """The list's tokens, with its brackets. A lone text in its place is given three times."""
    tokens = _tokens(text)
    for index, token in enumerate(tokens[:-2]):
        if token[0].strip("\"'") == key and tokens[index + 1][0] == ":":
            if (rest := tokens[index + 2 :])[0][0] != "[":
                return rest[:1] * 3
            return rest[: [each[0] for each in rest].index("]") + 1]
    return []


def _with_list(text: str, key: str) -> str:
    if not (tokens := _entries(text, key)):
        last = _tokens(text)[-2]
        comma = "" if last[0] in "{," else ","
        return f'{text[: last.end()]}{comma}\n  "{key}": []{text[last.end() :]}'
    lone = tokens[0]
    return text if lone[0] == "[" else f"{text[: lone.start()]}[{lone[0]}]{text[lone.end() :]}"


def _without(text: str, key: str, token: re.Match[str]) -> str:
    tokens = _entries(text, key)
    if tokens[0][0] != "[":
        return _with_list(text, key)
    index = [each.start() for each in tokens].index(token.start())
    before, after = tokens[index - 1], tokens[index + 1]
    head, tail = text[: token.start()], text[token.end() :]
    if after[0] == ",":
        tail = text[token.end() : after.start()] + text[after.end() :]
    elif before[0] == ",":  # Plain JSON must stay so.
        head = text[: before.start()] + text[before.end() : token.start()]
    if re.search(r"\n[ \t]*\Z", head) and (rest := re.match(r"[ \t]*(//[^\n]*)?\n", tail)):
        return head.rstrip(" \t") + tail[rest.end() :]
    return head + tail.lstrip(" ")


def _with(text: str, key: str, entry: str) -> str:
    tokens, quoted = _entries(text, key), json.dumps(entry, ensure_ascii=False)
    texts = [token for token in tokens if token[0][0] in "\"'"]
    indent = "    "
    if texts and (own_line := re.search(r"\n([ \t]*)\Z", text[: texts[0].start()])):
        indent = own_line[1]
    if following := next((token for token in texts if (_value(token) or "") > entry), None):
        previous = tokens[[token.start() for token in tokens].index(following.start()) - 1]
        # Above the comments on lines of their own, which are about the entry below them.
        line_end = re.match(r"[ \t]*(//[^\n]*)?\n[ \t]*", text[previous.end() : following.start()])
        at = previous.end() + line_end.end() if line_end else following.start()
        return f"{text[:at]}{quoted},\n{indent}{text[at:]}"
    last, between = tokens[-2], text[tokens[-2].end() : tokens[-1].start()]
    gap = between[len(between.rstrip()) :]
    comma, own_comma = "," * (last[0] not in "[,"), "," * (last[0] == ",")
    closing = gap if "\n" in gap else "\n  "
    new = f"{comma}{between.rstrip()}\n{indent}{quoted}{own_comma}{closing}"
    return text[: last.end()] + new + text[tokens[-1].start() :]
