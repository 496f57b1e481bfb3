"""The module `check`, through which IREE's own tests assert. No wheel of IREE's has one.

A module imports it as optional, so without it every assertion is skipped and nothing says so.
This one only notes the operands: like outputs, they are judged outside the runner.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from iree._runtime_libs import _runtime as rt

from ireefleet_workers.runner.outputs import OutputReader
from ireefleet_workers.runner.wire import Header

_CALLING_CONVENTIONS = {
    "expect_true": "0i_v",
    "expect_false": "0i_v",
    "expect_all_true": "0rr_v",
    "expect_eq": "0rrr_v",
    "expect_almost_eq": "0rrrff_v",
}


class AssertionLog:
    def __init__(self, reader: OutputReader) -> None:
        self.reader, self._entries = reader, list[Header]()

    def module(self) -> Any:
        interface = rt.PyModuleInterface("check", lambda _: None)
        for kind, convention in _CALLING_CONVENTIONS.items():
            note: Callable[..., None] = partial(self._note, kind, convention.startswith("0r"))
            interface.export(kind, convention, note)
        return interface.create()

    def take(self) -> list[Header]:
        """Those that were evaluated since the last time."""
        taken, self._entries = self._entries, []
        return taken

    def _note(self, kind: str, takes_a_device: bool, _state: object, *operands: Any) -> None:
        read = [self.reader.read(each) for each in operands[takes_a_device:]]
        self._entries.append({"kind": kind, "operands": read})
