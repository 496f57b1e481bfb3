"""What holds for every page: the cookie, the proof against forged requests, and the headers."""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse, Response

from ireefleet.reports.html import POLICY, render
from ireefleet.store.sessions import LIFETIME
from ireefleet_jobs.base.errors import ForbiddenError

COOKIE = "ireefleet"
SIGN_IN, SIGN_OUT = "/signin", "/signout"
_NOT_PAGES = ("/api/", "/metrics", "/healthz", "/readyz")
_FORGED = "That request did not come from this server's pages. Reload the page, and try again."
HEADERS = {
    "Content-Security-Policy": f"{POLICY}; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_page(path: str) -> bool:
    """The cookie counts for pages alone, so no other site can make a browser call the API."""
    return not path.startswith(_NOT_PAGES)


def session_of(request: Request) -> str:
    return request.cookies.get(COOKIE, "")


def remember(response: Response, request: Request, session: str) -> None:
    """Lax, so that a link from a mail or from CI opens its page. No link changes anything."""
    is_secure = "https" in (request.url.scheme, request.headers.get("x-forwarded-proto"))
    response.set_cookie(
        COOKIE,
        session,
        max_age=LIFETIME,
        httponly=True,
        samesite="lax",
        secure=is_secure,
    )


def require_own_origin(headers: Mapping[str, str]) -> None:
    """Another port of this host is the same site to a cookie, but not the same origin."""
    if site := headers.get("sec-fetch-site"):
        is_ours = site in ("same-origin", "none")
    else:
        is_ours = "origin" not in headers or urlsplit(headers["origin"]).netloc == headers.get(
            "host"
        )
    if not is_ours:
        raise ForbiddenError(_FORGED)


async def require_proof(request: Request) -> None:
    """Each form carries a value that only one who knows the session's secret can make."""
    given = (await request.form()).get("proof")
    if not isinstance(given, str) or not hmac.compare_digest(
        given.encode(errors="replace"), _proof(request).encode()
    ):
        raise ForbiddenError(_FORGED)


def show(request: Request, template: str, status: int = 200, **values: object) -> HTMLResponse:
    shared = {"user": request.scope.get("user"), "proof": _proof(request), "path": request.url.path}
    return HTMLResponse(render(template, **shared, **values), status, HEADERS)


def go_to(path: str) -> RedirectResponse:
    return RedirectResponse(path, 303)


def _proof(request: Request) -> str:
    return hmac.new(session_of(request).encode(), b"form", hashlib.sha256).hexdigest()
