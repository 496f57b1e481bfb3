"""What a server does by itself, beside answering requests and scheduling."""

import logging
import threading
from collections.abc import Callable

from ireefleet.service.service import FleetService
from ireefleet_jobs.base.errors import UnavailableError
from ireefleet_jobs.results.administration import Retention

log = logging.getLogger(__name__)


def pause_between_prunings(rule: Retention) -> float:
    """Ten minutes, or less where the rule's own age is short."""
    return max(1.0, min(600.0, (rule.older_than or 6000.0) / 10))


def prune(service: FleetService, rule: Retention) -> None:
    tally = service.collect_garbage(rule)
    if tally.dry_run or tally.artifacts or tally.tasks or tally.jobs:
        what = "retention would remove" if tally.dry_run else "retention removed"
        log.info(what, extra=tally.model_dump())


def repeat(chore: Callable[[], None], pause: float, stopping: threading.Event) -> None:
    """In a thread that the server does not wait for. Each chore is safe to cut off."""

    def loop() -> None:
        while True:
            wait = pause
            try:
                chore()
            except UnavailableError as error:
                log.warning("a chore waits for the store", extra={"reason": str(error)})
                wait = max(pause, 5)
            except Exception:
                log.exception("a chore failed")
                wait = max(pause, 60)
            if stopping.wait(wait):
                return

    threading.Thread(target=loop, daemon=True).start()
