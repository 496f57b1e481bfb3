"""The addresses of the things that pages name, and links to those that a sentence names."""

import re
from urllib.parse import quote

from markupsafe import Markup, escape

from ireefleet_jobs.base.text import printable
from ireefleet_jobs.iree.backends import BACKENDS

_NAMED = re.compile(
    r"(?:(?<=[Jj]ob )|(?<=jobs )|(?<=wait )|(?<=and ))(?P<job>[0-9a-f]{12})\b"
    r"|(?:(?<=explain )|(?<=logs )|(?<=repro ))(?P<result>[0-9a-f]{16})\b"
    rf"|(?<![^\s(])(?P<device>\w[\w.-]*/(?:{'|'.join(BACKENDS)})(?:/[\w.-]*\w)?)(?![\w/]|\.\w)"
)


def address_of(kind: str, name: str) -> str:
    quoted = quote(name, safe="/", errors="replace")
    return {
        "job": f"/jobs/{quoted}",
        "result": f"/results/{quoted}",
        "device": f"/devices#{quoted}",
        "toolchain": f"/toolchains?name={quoted}#{quoted}",
    }[kind]


def link(kind: str, name: str | None, text: str | None = None) -> Markup:
    if not name:
        return Markup()
    return Markup('<a href="{}">{}</a>').format(address_of(kind, name), printable(text or name))


def with_links(text: str) -> Markup:
    text, parts, end = printable(text), [], 0
    for named in _NAMED.finditer(text):
        parts += [escape(text[end : named.start()]), link(str(named.lastgroup), named[0])]
        end = named.end()
    return Markup().join([*parts, text[end:]])
