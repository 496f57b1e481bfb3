"""Take the paths of a machine, and with them its users' names, out of text that others may read."""

import re
from collections.abc import Mapping

_START = r"(?<![\w.~/<>-])"
_FOLDERS = r"""(?:/[^\s/'"`:;,()<>=&\\]++){0,32}?"""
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
