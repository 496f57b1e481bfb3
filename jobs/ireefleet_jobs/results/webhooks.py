"""Webhooks: the addresses that a server tells about what happens."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, HttpUrl

from ireefleet_jobs.base.errors import suggest
from ireefleet_jobs.base.value import Value
from ireefleet_jobs.spec.fields import Name, Spec, Words, lowered
from ireefleet_jobs.spec.labels import Labels


class Event(StrEnum):
    JOB_FINISHED = "job.finished"
    NEW_FAILURE = "job.new_failure"
    QUARANTINE = "device.quarantined"
    TEST = "webhook.test"


EVENTS = tuple(each.value for each in Event if each is not Event.TEST)


def _events(words: tuple[str, ...]) -> tuple[str, ...]:
    for word in words:
        if word not in EVENTS:
            raise ValueError(f"unknown event {word!r}. {suggest(word, EVENTS)}")
    return tuple(dict.fromkeys(words)) or EVENTS


def checked_address(url: str) -> str:
    try:
        return str(HttpUrl(url.strip()))
    except ValueError:
        raise ValueError("that is no address. Write it like https://example.com/hook.") from None


Address = Annotated[str, AfterValidator(checked_address)]


class WebhookSpec(Spec):
    name: Name
    url: Address
    events: Annotated[Words, AfterValidator(_events)] = EVENTS
    labels: Labels = {}
    """Only jobs that have all of these are told of. A quarantine has no job, and always is."""
    format: Annotated[Literal["json", "slack"], BeforeValidator(lowered)] = "json"


class Webhook(Value):
    """One that is registered. Its secret and its whole address are never given back."""

    name: str
    host: str
    events: list[str]
    labels: dict[str, str]
    format: str
    waiting: int
    """How many messages are still to be delivered."""
    given_up: int
    """How many were never taken, for all the tries."""
    last_try_at: datetime | None
    last_error: str
    """Empty if the last try succeeded."""
