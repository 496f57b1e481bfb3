"""A token crosses no network in the clear by default, and the admin's goes only to its server."""

import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from ireefleet import Fleet, FleetError, RequestError
from ireefleet.base.settings import Settings, write_secret
from ireefleet.server import serving


@contextmanager
def listening():
    """A stand-in for a server, which notes each request's token and lists no jobs."""
    tokens = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokens.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[]")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server, tokens
        finally:
            server.shutdown()


@pytest.fixture
def home(tmp_path):
    write_secret(tmp_path / "admin-token", "secret")
    return tmp_path


def test_a_stranger_on_loopback_is_not_sent_the_admins_token(home):
    with listening() as (server, tokens):
        Fleet(f"http://127.0.0.1:{server.server_port}", home=home).jobs()
    assert tokens == [None]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_homes_own_server_is_sent_it_only_while_it_holds_the_port(home, host):
    with listening() as (server, tokens):
        address = f"{host}:{server.server_port}"
        with serving.recorded_as_own(home, server.socket):
            Fleet(address, home=home).jobs()
            (record,) = (home / "servers").iterdir()
        record.touch()  # As a server that was killed leaves it.
        Fleet(address, home=home).jobs()
    assert tokens == ["Bearer secret", None]


def test_an_address_of_another_machine_gets_tls_unless_it_says_otherwise(home, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror("this test looks up no host")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    with pytest.raises(FleetError, match=r"Cannot reach https://fleet\.invalid:8340"):
        Fleet("fleet.invalid:8340", token="secret", home=home).jobs()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "fleet.invalid"])
def test_serving_beyond_loopback_without_tls_is_refused(tmp_path, host, monkeypatch):
    monkeypatch.setattr(serving, "configure_logs", lambda **_: None)
    monkeypatch.setattr(serving, "_listen", lambda _: pytest.fail("it began to listen"))
    with pytest.raises(RequestError, match=r"--tls-cert.*--behind-tls-proxy"):
        serving.serve(Settings(tmp_path), serving.ListenSettings(host, 0, None, None, 1), None)
