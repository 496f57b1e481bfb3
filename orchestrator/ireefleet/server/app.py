"""The web application: the API, the pages, metrics and the health check, behind the token check."""

import warnings
from importlib.metadata import version

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from ireefleet.base.settings import Settings
from ireefleet.server import pages
from ireefleet.server.api import router
from ireefleet.server.authentication import Authenticator, AuthMiddleware
from ireefleet.server.metrics import FleetCollector
from ireefleet.server.problems import handle_errors
from ireefleet.store import Store
from ireefleet.store.lease import LeaseState
from ireefleet_jobs.base.errors import UnavailableError


def create_app(
    store: Store, settings: Settings, admin_token: str | None, max_upload: int
) -> FastAPI:
    # FastAPI silences this itself, but not for models that are built on first use, as ours are.
    warnings.filterwarnings("ignore", "The 'alias' attribute with value")
    # FastAPI's own documentation pages load scripts from the internet, so they are off.
    app = FastAPI(
        title="ireefleet",
        version=version("ireefleet"),
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
    )
    app.state.store, app.state.settings = store, settings
    app.state.keys = Authenticator(store.tokens, store.sessions, admin_token)
    app.add_middleware(AuthMiddleware, app.state.keys, max_upload)
    app.include_router(router)
    app.include_router(pages.router)
    handle_errors(app)

    def lease_state() -> LeaseState:
        try:
            return store.leases.state()
        except UnavailableError:  # Its message names the database, and anyone may ask here.
            raise UnavailableError("The store cannot be used. See the server's log.") from None

    @app.get("/healthz")
    def health() -> dict[str, str]:
        """200 while this server takes jobs, which a standby does too. Needs no token."""
        lease_state()
        return {"status": "ok"}

    @app.get("/readyz")
    def readiness() -> dict[str, str]:
        """200 while work is being scheduled, by this server or by another. Needs no token."""
        if lease_state().why_unready:  # The reason may name hosts and paths.
            raise UnavailableError("Nothing is being scheduled. A waiting job says why.")
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(FleetCollector(store)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app
