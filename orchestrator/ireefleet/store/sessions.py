"""The sessions of browsers. A cookie holds only a session's secret, which the server can end."""

import hmac
import secrets
import time

import sqlalchemy as sa

from ireefleet.store.database import Database
from ireefleet.store.schema import sessions, tokens
from ireefleet.store.tokens import hash_of

LIFETIME = 14 * 86400


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def begin(self, name: str, token: str) -> str:
        """Gives its secret."""
        secret, now = secrets.token_urlsafe(32), time.time()
        row = {"hash": hash_of(secret), "name": name, "seal": _seal(secret, hash_of(token))}
        with self._database.writing() as connection:
            connection.execute(sa.delete(sessions).where(sessions.c.expires_at < now))
            connection.execute(sa.insert(sessions), row | {"expires_at": now + LIFETIME})
        return secret

    def end(self, secret: str) -> None:
        with self._database.writing() as connection:
            connection.execute(sa.delete(sessions).filter_by(hash=hash_of(secret)))

    def token_hash(self, secret: str, unstored_token: str | None) -> str | None:
        """Of the token that the session was begun with, for as long as both are good."""
        query = sa.select(sessions.c.seal, tokens.c.hash).outerjoin_from(
            sessions, tokens, sessions.c.name == tokens.c.name
        )
        query = query.where(sessions.c.hash == hash_of(secret), sessions.c.expires_at > time.time())
        with self._database.reading() as connection:
            if (row := connection.execute(query).first()) is None:
                return None
        hashes = filter(None, (row.hash, unstored_token and hash_of(unstored_token)))
        return next((h for h in hashes if hmac.compare_digest(row.seal, _seal(secret, h))), None)


def _seal(secret: str, token_hash: str) -> str:
    """Without the cookie, it tells nothing of a token that somebody chose badly."""
    return hmac.digest(secret.encode(), token_hash.encode(), "sha256").hex()
