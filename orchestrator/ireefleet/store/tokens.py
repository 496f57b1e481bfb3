"""Tokens and browsers' sessions. Only hashes of their long, random secrets are kept."""

import hashlib
import hmac
import secrets
import time
import unicodedata

import sqlalchemy as sa

from ireefleet.store.database import StorePart
from ireefleet.store.schema import sessions, speakers, tokens
from ireefleet_jobs.base.errors import NotFoundError, RequestError
from ireefleet_jobs.base.text import is_one_line
from ireefleet_jobs.results.administration import User

LIFETIME = 14 * 86400


def new_secret() -> str:
    return f"ift_{secrets.token_urlsafe(32)}"


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _as_it_looks(name: str) -> str:
    """Some scripts need the two joiners, so those stay."""
    seen = (c for c in name if unicodedata.category(c) != "Cf" or c in "\u200c\u200d")
    return " ".join("".join(seen).split())


class Tokens(StorePart):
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
            removal = sa.delete(tokens).filter_by(name=name)
            if not (is_one_line(name) and connection.execute(removal).rowcount):
                raise NotFoundError(f"There is no token for {name!r}. See `ireefleet token list`.")
            connection.execute(sa.delete(speakers).filter_by(name=name))

    def users(self) -> list[User]:
        grants = self._database.read(sa.select(speakers).order_by(speakers.c.branch)).all()
        return [
            user.replace(speaks_for=tuple(branch for name, branch in grants if name == user.name))
            for user in self._users(sa.true())
        ]

    def user_of(self, secret: str) -> User | None:
        return self.user_with_hash(hash_of(secret))

    def user_with_hash(self, hash: str) -> User | None:
        return next(iter(self._users(tokens.c.hash == hash)), None)

    def _users(self, condition: sa.ColumnElement[bool]) -> list[User]:
        query = sa.select(*tokens.c["name", "role", "max_priority"]).where(condition)
        query = query.order_by(tokens.c.name)
        return [User.of(row._asdict()) for row in self._database.read(query)]


class Sessions(StorePart):
    def begin(self, name: str, token: str) -> str:
        """Begin a session, and give its secret."""
        secret = secrets.token_urlsafe(32)
        now = time.time()
        row = {"hash": hash_of(secret), "name": name, "seal": _seal(secret, hash_of(token))}
        with self._database.writing() as connection:
            connection.execute(sa.delete(sessions).where(sessions.c.expires_at < now))
            connection.execute(sa.insert(sessions), row | {"expires_at": now + LIFETIME})
        return secret

    def end(self, secret: str) -> None:
        self._database.write(sa.delete(sessions).filter_by(hash=hash_of(secret)))

    def token_hash(self, secret: str, unstored_token: str | None) -> str | None:
        """Give the hash of the token that a session was begun with, while both are good."""
        query = sa.select(sessions.c.seal, tokens.c.hash).outerjoin_from(
            sessions, tokens, sessions.c.name == tokens.c.name
        )
        query = query.where(sessions.c.hash == hash_of(secret), sessions.c.expires_at > time.time())
        if (row := self._database.read(query).first()) is None:
            return None
        hashes = filter(None, (row.hash, unstored_token and hash_of(unstored_token)))
        return next((h for h in hashes if hmac.compare_digest(row.seal, _seal(secret, h))), None)


def _seal(secret: str, token_hash: str) -> str:
    """Tie a session to its token. Without the cookie, it tells nothing of a weak token."""
    return hmac.digest(secret.encode(), token_hash.encode(), "sha256").hex()
