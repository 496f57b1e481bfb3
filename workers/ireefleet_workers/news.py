"""What a node tells the scheduler about its orders, and the form in which that travels.

The form is lists, text, JSON and bytes, which Ray sends as msgpack. Nothing is ever unpickled.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ireefleet_jobs.orders import Order, Reply
from ireefleet_jobs.value import Digest


@dataclass(frozen=True)
class Lacking:
    """The order waits for these artifacts. Send them, and then the order again."""

    order_id: str
    digests: list[Digest]


@dataclass(frozen=True)
class Finished:
    """An order whose artifacts are not all in `small` stays pinned until it is dropped."""

    order_id: str
    reply: Reply
    small: dict[Digest, bytes]


@dataclass(frozen=True)
class Unstarted:
    """The order was sent ahead, but the work before it proved slow. Another node may be free."""

    order_id: str


@dataclass(frozen=True)
class Blocked:
    """The order waits for a lock that another fleet holds. An empty reason ends the wait."""

    order_id: str
    reason: str


News = Lacking | Finished | Unstarted | Blocked


def encode(news: News) -> list[Any]:
    match news:
        case Finished(order_id, reply, small):
            rest = reply.model_dump_json(exclude={"answer"}, exclude_defaults=True)
            return ["finished", order_id, reply.answer.model_dump_json(), rest, small]
        case Lacking(order_id, digests):
            return ["lacking", order_id, digests]
        case Unstarted(order_id):
            return ["unstarted", order_id]
        case Blocked(order_id, reason):
            return ["blocked", order_id, reason]


def decode(encoded: list[Any], orders: Mapping[str, Order]) -> News | None:
    """None for news of an order that is not open. Raises `ValueError` for what is malformed."""
    if (order := orders.get(encoded[1])) is None:
        return None
    match encoded:
        case ["finished", _, str(answer), str(rest), dict(small)]:
            # The answer's type follows from the order, so that a node cannot choose another.
            typed = order.request.answer_type.model_validate_json(answer)
            return Finished(order.id, Reply(answer=typed, **json.loads(rest)), small)
        case ["lacking", _, list(digests)] if order.request.inputs().issuperset(digests):
            return Lacking(order.id, digests)
        case ["unstarted", _]:
            return Unstarted(order.id)
        case ["blocked", _, str(reason)]:
            return Blocked(order.id, reason)
    raise ValueError("its agent sent news that makes no sense")
