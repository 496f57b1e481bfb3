"""What a node writes in place of its own folders, in all that it says of an attempt."""

import os
import site
import sys
from pathlib import Path

import ireefleet_workers


def names_for_folders(node_folder: Path) -> dict[str, str]:
    names = {
        Path(os.path.expanduser("~")): "~",  # noqa: PTH111  # A user may have none.
        Path(sys.base_prefix): "$PYTHON",
        Path(sys.prefix): "$PYTHON",
        Path(ireefleet_workers.__path__[0]).parent: "$PACKAGES",
        **dict.fromkeys(map(Path, site.getsitepackages()), "$PACKAGES"),
        node_folder: "$NODE",
    }
    # A folder such as /usr names nobody, and its name also occurs inside other paths.
    return {
        str(form): name
        for folder, name in names.items()
        for form in (folder, folder.resolve())
        if len(form.parts) > 2 and form != Path("/usr/local")
    }
