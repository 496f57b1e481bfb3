"""What every request passes before its body is read: the token, the size limits, and the log."""

import hmac
import logging
import time
from dataclasses import dataclass

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ireefleet.server import browsers
from ireefleet.server.problems import respond
from ireefleet.store.tokens import Sessions, Tokens, hash_of
from ireefleet_jobs.base.errors import FleetError, ForbiddenError, TooLargeError, UnauthorizedError
from ireefleet_jobs.base.units import show_size
from ireefleet_jobs.results.administration import ADMIN, Role, User

log = logging.getLogger(__name__)

MAX_REQUEST = 64 << 20
_MAX_SIGN_IN = 8 << 10
_SUBMIT = "/submit"


@dataclass(frozen=True)
class Authenticator:
    tokens: Tokens
    sessions: Sessions
    admin_token: str | None

    def user_of_session(self, secret: str) -> User:
        if secret and (hash := self.sessions.token_hash(secret, self.admin_token)):
            if self.admin_token and hash == hash_of(self.admin_token):
                return ADMIN
            if user := self.tokens.user_with_hash(hash):
                return user
        raise UnauthorizedError("This needs a token. Sign in with one.")

    def user_of(self, secret: str) -> User:
        if not secret:
            raise UnauthorizedError("This needs a token. Set IREEFLEET_TOKEN to one from an admin.")
        if self.admin_token and hmac.compare_digest(hash_of(secret), hash_of(self.admin_token)):
            return ADMIN
        if user := self.tokens.user_of(secret):
            return user
        raise UnauthorizedError("The token is wrong or was revoked. Ask an admin for a new one.")


@dataclass
class AuthMiddleware:
    """Checks every request of the app, so that a new route cannot forget to ask for a token."""

    app: ASGIApp
    keys: Authenticator
    max_upload: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in ("/healthz", "/readyz"):
            await self.app(scope, receive, send)
            return
        request = Request(scope)
        start = time.monotonic()
        limit, received = self._limit_for(scope), 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            _require_within(received, limit, scope["path"])
            return message

        async def logging_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                _log_request(scope, message["status"], time.monotonic() - start)
            await send(message)

        try:
            if browsers.is_page(scope["path"]) and scope["method"] not in ("GET", "HEAD"):
                browsers.require_own_origin(request.headers)
            if scope["path"] not in (browsers.SIGN_IN, browsers.SIGN_OUT):
                scope["user"] = await run_in_threadpool(self._user_of, request)
            if scope["path"] == _SUBMIT and not request.user.role.covers(Role.SUBMIT):
                raise ForbiddenError("This token may only view. Ask an admin for another.")
            _require_within(int(request.headers.get("content-length", 0)), limit, scope["path"])
        except FleetError as error:
            await respond(request, error)(scope, receive, logging_send)
        else:
            await self.app(scope, counting_receive, logging_send)

    def _user_of(self, request: Request) -> User:
        scheme, _, secret = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.keys.user_of(secret)
        if browsers.is_page(request.scope["path"]):
            return self.keys.user_of_session(browsers.session_of(request))
        return self.keys.user_of("")

    def _limit_for(self, scope: Scope) -> int:
        if scope["path"] == browsers.SIGN_IN:
            return _MAX_SIGN_IN
        is_upload = scope["method"] == "PUT" or scope["path"] == _SUBMIT
        return self.max_upload if is_upload else MAX_REQUEST


def _require_within(size: int, limit: int, path: str) -> None:
    if size > limit and path == browsers.SIGN_IN:
        raise TooLargeError("That is far too long for a token. Paste only the token itself.")
    if size > limit:
        raise TooLargeError(
            f"The request is over this server's limit of {show_size(limit)}. "
            "Split the job, or for a file, ask an admin to raise --max-upload."
        )


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    """Never a header or a query, which may hold secrets; nor the many reads that went well."""
    if scope["method"] != "GET" or status >= 400:
        user = scope["user"].name if "user" in scope else None
        fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
        log.info("request", extra=fields | {"user": user, "seconds": round(seconds, 3)})
