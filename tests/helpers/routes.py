"""The server's routes, served by a thread of the test's own process."""

import socket
import threading

import uvicorn
from services import ServerClients
from support import eventually

from ireefleet.server.app import create_app
from ireefleet.store import Store


class InProcessServer(ServerClients):
    def __init__(self, settings, max_upload):
        self.home, self.store = settings.home, Store.open(settings)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        app = create_app(self.store, settings, self.TOKEN, max_upload)
        self._server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False))
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self._server.started)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()
        self.store.close()
