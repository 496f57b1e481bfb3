"""Values through a pipe between two of our own processes on one machine.

They are lists, text, numbers and bytes. `marshal` carries those, and runs no code to read them.
"""

import marshal
from multiprocessing.connection import Connection
from typing import Any


def send(pipe: Connection, value: Any) -> None:
    pipe.send_bytes(marshal.dumps(value))


def receive(pipe: Connection) -> Any:
    return marshal.loads(pipe.recv_bytes())
