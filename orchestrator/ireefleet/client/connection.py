"""A fleet's connection to its store or its server, which its jobs' handles use too."""

import os
import weakref
from typing import Self

from ireefleet.base.settings import Settings
from ireefleet.client.transports import Transport
from ireefleet_jobs.base.errors import RequestError


class FleetConnection:
    def __init__(
        self,
        server: str | None = None,
        *,
        token: str | None = None,
        home: str | os.PathLike[str] | None = None,
        db: str | None = None,
        artifacts: str | None = None,
        executor: str | None = None,
        attach: str | os.PathLike[str] | None = None,
    ) -> None:
        """Each argument takes the place of a setting. See docs/settings.md."""
        settings = Settings.resolve(home, db, artifacts, executor, attach)
        if not (server or home or db):
            server = os.environ.get("IREEFLEET_SERVER")
        self._transport = _connect(server, token or os.environ.get("IREEFLEET_TOKEN"), settings)
        self._close = weakref.finalize(self, self._transport.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """With no server, this cancels the unfinished jobs that it submitted, unless detached."""
        self._close()

    @property
    def is_remote(self) -> bool:
        """Whether it talks to a server."""
        return not self._transport.is_embedded

    def read(self, digest: str) -> bytes:
        """An artifact's bytes, checked against its digest."""
        return b"".join(self._transport.chunks(digest))

    def _require_open(self) -> None:
        if not self._close.alive:
            raise RequestError("This fleet is closed. Make a new Fleet().")


def _connect(server: str | None, token: str | None, settings: Settings) -> Transport:
    """Imports only the side that is used: SQLAlchemy alone takes a third of a second."""
    if server and settings.attach:
        raise RequestError(
            "Only a node's owner attaches devices. Give --attach to `serve` or `node`, not here."
        )
    if server:
        from ireefleet.client.transports.connection import HttpConnection
        from ireefleet.client.transports.remote import HttpTransport

        return HttpTransport(HttpConnection(server, token, settings))
    from ireefleet.client.transports.embedded import EmbeddedTransport

    return EmbeddedTransport(settings)
