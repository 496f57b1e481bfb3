"""Errors as HTTP answers. All have one body, from which a client raises the same error."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from pydantic_core import PydanticSerializationError
from starlette.exceptions import HTTPException

from ireefleet_jobs import errors
from ireefleet_jobs.spec import problem_in
from ireefleet_jobs.text import printable
from ireefleet_jobs.value import Value

_STATUSES: dict[type[errors.FleetError], int] = {
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.MissingFilesError: 409,
    errors.TooLargeError: 413,
    errors.SpecError: 422,
    errors.RequestError: 400,
    errors.FleetError: 503,
}


class Problem(Value):
    kind: str
    message: str
    """What is wrong, and the next step."""
    problem: str = ""
    place: list[str | int] = []
    """For a wrong spec: the message without its place, and the keys that lead there."""


def respond(error: errors.FleetError, status: int | None = None) -> Response:
    body = Problem(kind=error.kind, message=printable(str(error)))
    if isinstance(error, errors.SpecError):
        place = [printable(key) if isinstance(key, str) else key for key in error.place]
        body = body.replace(problem=printable(error.problem), place=place)
    status = status or next(code for kind, code in _STATUSES.items() if isinstance(error, kind))
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return Response(body.model_dump_json(), status, headers, "application/json")


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(errors.FleetError)
    def ours(_: Request, error: errors.FleetError) -> Response:
        return respond(error)

    @app.exception_handler(RequestValidationError)
    def invalid(_: Request, error: RequestValidationError) -> Response:
        problem = problem_in(error.errors()[0])
        within = problem.place[2:] if problem.place[:2] == ("body", "spec") else problem.place
        return respond(errors.SpecError(problem.problem, within))

    @app.exception_handler(UnicodeError)
    @app.exception_handler(PydanticSerializationError)
    def not_text(_: Request, error: Exception) -> Response:
        return respond(
            errors.RequestError("The request has text that is not valid Unicode. Remove it.")
        )

    @app.exception_handler(HTTPException)
    def no_route(_: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, errors.FleetError):  # Met while the body was being read.
            return respond(error.__cause__)
        problem = errors.RequestError(f"{error.detail}. /api/v1/openapi.json describes the API.")
        response = respond(problem, error.status_code)
        response.headers.update(error.headers or {})
        return response
