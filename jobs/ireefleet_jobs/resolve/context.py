"""What targets and programs are both resolved against: the fleet, and the submission."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from ireefleet_jobs.base.errors import at, suggest
from ireefleet_jobs.iree.flags import check_flag, name_of, with_file
from ireefleet_jobs.iree.spellings import FlagTranslator
from ireefleet_jobs.iree.toolchains import Toolchain, is_release, release_named
from ireefleet_jobs.resolve.job import (
    Files,
)
from ireefleet_jobs.resolve.uploads import Uploads
from ireefleet_jobs.spec.requests import Submission
from ireefleet_jobs.tensors.sources import Opener


@dataclass(frozen=True)
class ResolveContext:
    submission: Submission
    open: Opener
    toolchain: str
    device_timeout: float
    known_flags: Callable[[], Collection[str]] | None = None
    """The names of the flags that the fleet's toolchain takes."""
    registered: Callable[[], Sequence[Toolchain]] | None = None
    releases: Callable[[], Sequence[str]] = tuple
    """Those of IREE that nodes can install, oldest first."""

    @cached_property
    def uploads(self) -> Uploads:
        return Uploads(self.submission.files, self.open)

    def flags(
        self, flags: Sequence[str], spellings: FlagTranslator, files: Files, beside: str | None
    ) -> tuple[str, ...]:
        resolved = []
        for index, given in enumerate(flags):
            with at("flags", index):
                if flag := with_file(
                    spellings.flag(given), lambda p: self.uploads.lay(p, files, beside)
                ):
                    check_flag(flag)
                    self._require_known(name_of(flag))
                    resolved.append(flag)
        return tuple(resolved)

    def _require_known(self, flag: str) -> None:
        """Here, so that a typo is one message and not one for every program and target."""
        if self.known_flags is None or flag in self.known_flags():
            return
        if all(each.toolchain in (None, self.toolchain) for each in self.submission.spec.target):
            nearest = get_close_matches(flag, self.known_flags(), n=1, cutoff=0)[0]
            raise ValueError(f"IREE {self.toolchain} has no flag {flag}. The nearest is {nearest}.")

    def toolchain_named(self, name: str | None) -> Toolchain:
        if name in (None, self.toolchain):
            return Toolchain(name=self.toolchain)
        assert name
        if is_release(name):
            return Toolchain(name=release_named(name))
        if self.registered is None:
            return Toolchain(name=name)
        if name not in (known := {each.name: each for each in self.registered()}):
            advice = suggest(name, known) if known else "See `ireefleet toolchain add`."
            raise ValueError(f"'{name}' is no version like 3.11.0, and is not registered. {advice}")
        return known[name]
