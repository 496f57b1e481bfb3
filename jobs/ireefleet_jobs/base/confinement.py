"""How far a node confines the children that run what was submitted. See docs/trust.md."""

from enum import StrEnum

from ireefleet_jobs.base.errors import RequestError, suggest

VARIABLE = "IREEFLEET_CONFINE"


class ConfinementMode(StrEnum):
    OFF = "off"
    DEFAULT = "default"
    """Away from the fleet's secrets, store, cache, code and processes, and from other jobs."""
    STRICT = "strict"
    """Also with no network, and no writing outside the scratch folder."""

    @staticmethod
    def named(word: str | None) -> "ConfinementMode | None":
        if not word:
            return None
        if (name := word.strip().lower()) not in list(ConfinementMode):
            advice = suggest(name, list(ConfinementMode))
            raise RequestError(f"{word!r} is not a value of --confine or {VARIABLE}. {advice}")
        return ConfinementMode(name)
