"""Messages between a node and its children: a JSON header and raw buffers. Never a pickle."""

import json
import socket
import struct
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Header = dict[str, Any]
Buffer = bytes | bytearray | memoryview
Handler = Callable[[Header, list[bytearray]], tuple[Header, Sequence[Buffer]]]


class RefusedError(Exception):
    """A child's diagnostic, worded for the user."""


def send(channel: socket.socket, header: Header, buffers: Sequence[Buffer] = ()) -> None:
    text = json.dumps([header, [len(buffer) for buffer in buffers]]).encode()
    channel.sendall(struct.pack("!Q", len(text)) + text)
    for buffer in buffers:
        channel.sendall(buffer)


def receive(channel: socket.socket) -> tuple[Header, list[bytearray]]:
    """The next message. Raises EOFError once the other side has gone."""
    (length,) = struct.unpack("!Q", _read(channel, 8))
    header, sizes = json.loads(_read(channel, length))
    return header, [_read(channel, size) for size in sizes]


def serve(channel: socket.socket, handlers: Mapping[str, Handler]) -> None:
    """Answer requests until the node hangs up. An exception is an answer too."""
    while True:
        try:
            request, buffers = receive(channel)
        except (EOFError, ConnectionError):
            return
        try:
            reply = handlers[request["op"]](request, buffers)
        except RefusedError as error:
            reply = {"error": str(error)}, ()
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}, ()
        send(channel, *reply)


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        if not (count := channel.recv_into(rest)):
            raise EOFError
        rest = rest[count:]
    return data
