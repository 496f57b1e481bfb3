"""Tokens, of which only hashes are kept. They are random and long, so a plain hash is enough."""

import hashlib
import secrets
import time
import unicodedata

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import speakers, tokens
from ireefleet_jobs.base.errors import NotFoundError, RequestError
from ireefleet_jobs.base.text import is_one_line
from ireefleet_jobs.results.administration import User


def new_secret() -> str:
    return f"ift_{secrets.token_urlsafe(32)}"


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _as_it_looks(name: str) -> str:
    """Some scripts need the two joiners, so those stay."""
    seen = (c for c in name if unicodedata.category(c) != "Cf" or c in "\u200c\u200d")
    return " ".join("".join(seen).split())


class Tokens:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, user: User, secret: str) -> None:
        if user.name != (plain := _as_it_looks(user.name)):
            raise RequestError(
                f"The name {user.name!a} has a stray space or a hidden character. Use {plain!r}."
            )
        row = {
            "name": user.name,
            "role": user.role.value,
            "max_priority": user.max_priority,
            "hash": hash_of(secret),
            "created_at": time.time(),
        }
        with self._database.writing() as connection:
            if not connection.scalar(
                self._database.insert_new(tokens).returning(tokens.c.name), row
            ):
                raise RequestError(
                    f"There is a token for '{user.name}'. Revoke it, or take another name."
                )
            for branch in set(user.speaks_for):
                connection.execute(sa.insert(speakers), {"name": user.name, "branch": branch})

    def revoke(self, name: str) -> None:
        with self._database.writing() as connection:
            if (
                not is_one_line(name)
                or not connection.execute(sa.delete(tokens).filter_by(name=name)).rowcount
            ):
                raise NotFoundError(f"There is no token for {name!r}. See `ireefleet token list`.")
            connection.execute(sa.delete(speakers).filter_by(name=name))

    def users(self) -> list[User]:
        with self._database.reading() as connection:
            grants = connection.execute(sa.select(speakers).order_by(speakers.c.branch)).all()
        return [
            user.replace(speaks_for=tuple(branch for name, branch in grants if name == user.name))
            for user in self._users(sa.true())
        ]

    def user_of(self, secret: str) -> User | None:
        return self.user_with_hash(hash_of(secret))

    def user_with_hash(self, hash: str) -> User | None:
        return next(iter(self._users(tokens.c.hash == hash)), None)

    def _users(self, condition: sa.ColumnElement[bool]) -> list[User]:
        query = (
            sa.select(*tokens.c["name", "role", "max_priority"])
            .where(condition)
            .order_by(tokens.c.name)
        )
        with self._database.reading() as connection:
            return [User.of(row._asdict()) for row in connection.execute(query)]
