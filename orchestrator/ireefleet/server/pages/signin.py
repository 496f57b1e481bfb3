"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response

from ireefleet.server.browsers import COOKIE, SIGN_IN, go_to, remember, show
from ireefleet.server.pages.common import PROVEN
from ireefleet_jobs.base.errors import UnauthorizedError

router = APIRouter()


@router.get(SIGN_IN)
def form(request: Request, next: str = "/") -> Response:
    return show(request, "signin", next=next)


@router.post(SIGN_IN)
def sign_in(request: Request, token: Annotated[str, Form()] = "", next: str = "/") -> Response:
    try:
        request.app.state.keys.user_of(token.strip() or "-")
    except UnauthorizedError as error:
        return show(request, "signin", 401, next=next, problem=str(error))
    is_ours = re.fullmatch(r"/(?![/\\])[!-~]*", next)
    remember(response := go_to(next if is_ours else "/"), request, token.strip())
    return response


@router.post("/signout", dependencies=PROVEN)
def sign_out() -> Response:
    (response := go_to(SIGN_IN)).delete_cookie(COOKIE)
    return response
