"""Deliver the outbox. Each webhook has a thread of its own, so one that hangs delays no other."""

import asyncio
import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlsplit

import httpx
import standardwebhooks

from ireefleet.client.transports.connection import LOOPBACK, trusted_authorities
from ireefleet.server.webhooks.payloads import body_of
from ireefleet.store import Store
from ireefleet.store.outbox import Message
from ireefleet_jobs.base.errors import UnavailableError

log = logging.getLogger(__name__)

TIMEOUT = 15.0
_CLAIM = TIMEOUT + 5
_HOUR = 3600
BACK_OFF = (2, 5, 15, 60, 300, 1800, 2 * _HOUR, 5 * _HOUR, 10 * _HOUR, 24 * _HOUR, 24 * _HOUR)
"""Seconds from each failed try to the next."""


@dataclass(frozen=True)
class Answer:
    error: str = ""
    retry_after: float = 0
    is_gone: bool = False
    """The receiver wants no more messages."""


class WebhookSender:
    def __init__(
        self, store: Store, public_url: str | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._store, self._public_url, self._clock = store, public_url, clock
        self._threads: dict[str, threading.Thread] = {}

    def start_what_is_due(self) -> None:
        self._threads = {name: each for name, each in self._threads.items() if each.is_alive()}
        for name in self._store.webhooks.with_messages_due(self._clock()):
            if name not in self._threads:
                thread = threading.Thread(target=self.deliver, args=(name,), daemon=True)
                self._threads[name] = thread
                thread.start()

    def deliver(self, name: str) -> None:
        """All that is due for one webhook. A message that a crash interrupts comes due again."""
        try:
            while message := self._store.webhooks.claim(name, self._clock(), _CLAIM):
                self._try(message)
        except UnavailableError as error:
            log.warning("webhooks wait for the store", extra={"reason": str(error)})

    def _try(self, message: Message) -> None:
        webhooks = self._store.webhooks
        try:
            if not (body := message.body or body_of(message, self._store, self._public_url)):
                webhooks.drop(message)
                return
            webhooks.keep_body(message, body, self._clock() + _CLAIM)
            answer = asyncio.run(_post(message, body))
        except UnavailableError:
            raise
        except Exception as error:  # One message must not block those behind it.
            log.exception("a message could not be sent", extra={"webhook": message.webhook.name})
            answer = Answer(f"ireefleet itself failed ({type(error).__name__}). See its log.")
        now, again_at = self._clock(), None
        if answer.error and not answer.is_gone and message.tries < len(BACK_OFF):
            pause = BACK_OFF[message.tries] * random.uniform(1, 1.2)
            again_at = now + max(pause, min(answer.retry_after, BACK_OFF[-1]))
        if answer.error:
            about = {"webhook": message.webhook.name, "id": message.id, "reason": answer.error}
            log.warning("a message was not taken", extra=about | {"given_up": again_at is None})
        webhooks.record_try(message, now, answer.error, again_at)


async def _post(message: Message, body: str) -> Answer:
    """It follows no redirect and reads no body. The timeout is for the whole of it."""
    now, url = datetime.now(UTC), message.webhook.url
    headers = {
        "content-type": "application/json",
        "webhook-id": message.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(message.secret).sign(message.id, now, body),
    }
    client = httpx.AsyncClient(
        timeout=None,
        verify=trusted_authorities(httpx.URL(url)),
        trust_env=urlsplit(url).hostname not in LOOPBACK,
    )
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            if response.is_success:
                return Answer()
            wait = response.headers.get("retry-after", "")
            status = response.status_code
            return Answer(
                f"The receiver answered {status} {httpx.codes.get_reason_phrase(status)}.",
                retry_after=float(wait) if wait.isdecimal() else 0,
                is_gone=status == httpx.codes.GONE,
            )
    except TimeoutError:
        return Answer(f"The receiver did not answer within {TIMEOUT:.0f} s.")
    except httpx.HTTPError as error:
        return Answer(f"The receiver could not be reached: {error or type(error).__name__}")
